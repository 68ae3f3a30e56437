// RUN: %opt --fuse --bufferize --reuse-in-place | FileCheck %s

// The sum replaces the skip connection %a. It cannot replace %b, whose neighbouring rows the window reads.
// CHECK: func.func private @dispatch_2({{.*}}) attributes {texelc.tied = [{input = {{.}} : i64, result = 2 : i64}]}
// CHECK: call @dispatch_0(%arg0, %[[A:[0-9]+]])
// CHECK: call @dispatch_1(%[[A]], %[[B:[0-9]+]])
// CHECK-NEXT: call @dispatch_2(%[[B]], %[[A]], %[[A]])
// CHECK-NEXT: call @dispatch_3(%[[A]], %arg1)
!t = tensor<1x1x8x32xf32>
#same = affine_map<(n, c, h, w) -> (n, c, h, w)>
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %empty = tensor.empty() : !t
  %d = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%c, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.addf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  %y = "nn.pool"(%d) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}

// -----

// An input that is read later survives.
// CHECK-NOT: texelc.tied
!t = tensor<1x1x8x32xf32>
#same = affine_map<(n, c, h, w) -> (n, c, h, w)>
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  // expected-remark @below {{its input is read again later}}
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %empty = tensor.empty() : !t
  %d = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%c, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.addf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  %f = "nn.pool"(%d) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%f, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.mulf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  return %y : !t
}

// -----

// So does one that is read transposed.
!t = tensor<1x1x8x8xf32>
#same = affine_map<(n, c, h, w) -> (n, c, h, w)>
#turned = affine_map<(n, c, h, w) -> (n, c, w, h)>
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %empty = tensor.empty() : !t
  %d = linalg.generic {indexing_maps = [#same, #turned, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%c, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.addf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  %y = "nn.pool"(%d) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}

// -----

// And one that the window reads as well as the addition.
!t = tensor<1x1x8x32xf32>
#same = affine_map<(n, c, h, w) -> (n, c, h, w)>
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %empty = tensor.empty() : !t
  %d = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%b, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.addf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  %y = "nn.pool"(%d) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
