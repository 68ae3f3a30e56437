// RUN: %opt --fuse --bufferize --elide-concats | FileCheck %s

// Each channel has 256 elements, so the second part starts at 256.
// CHECK-LABEL: func.func @main
// CHECK: %[[WHOLE:.*]] = "mem.alloc"() : () -> memref<1x2x8x32xf32>
// CHECK: %[[A:.*]] = "mem.part"(%[[WHOLE]]) {{.*}}<{strides = [512, 256, 32, 1]}>
// CHECK: call @dispatch_0(%arg0, %[[A]])
// CHECK: %[[B:.*]] = "mem.part"(%[[WHOLE]]) {{.*}}<{offset = 256 : i64, strides = [512, 256, 32, 1]}>
// CHECK: call @dispatch_1(%[[A]], %[[B]])
// CHECK-NEXT: call @dispatch_3(%[[WHOLE]], %arg1)
!t = tensor<1x1x8x32xf32>
!two = tensor<1x2x8x32xf32>
func.func @main(%x: !t) -> !two {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  // expected-remark @below {{its reader takes each element several times}}
  %c = tensor.concat dim(1) %a, %b : (!t, !t) -> !two
  %y = "nn.pool"(%c) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!two) -> !two
  return %y : !two
}

// -----

// A concatenation of a concatenation, into the model's output: nothing is allocated.
// CHECK-LABEL: func.func @main
// CHECK-NOT: mem.alloc
// CHECK: "mem.part"(%arg2) {{.*}}<{strides = [768, 256, 32, 1]}>
// CHECK: "mem.part"(%arg2) {{.*}}<{offset = 256 : i64, strides = [768, 256, 32, 1]}>
// CHECK: "mem.part"(%arg2) {{.*}} -> memref<1x2x8x32xf32, #mem.layout<{strides = [768, 256, 32, 1]}>>
// CHECK: "mem.part"(%arg2) {{.*}}<{offset = 512 : i64, strides = [768, 256, 32, 1]}>
// CHECK-NEXT: call
// CHECK-NEXT: return
!t = tensor<1x1x8x32xf32>
!two = tensor<1x2x8x32xf32>
!three = tensor<1x3x8x32xf32>
func.func @main(%x: !t, %w: tensor<1x1x2x1x1xf32>) -> !three {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  // expected-remark @below {{several kernels read its result}}
  %c = tensor.concat dim(1) %a, %b : (!t, !t) -> !two
  %d = "nn.conv"(%c, %w) {strides = [1, 1], dilations = [1, 1], pads = [0, 0]} : (!two, tensor<1x1x2x1x1xf32>) -> !t
  %y = tensor.concat dim(1) %c, %d : (!two, !t) -> !three
  return %y : !three
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: mem.part
!t = tensor<1x1x8x32xf32>
!two = tensor<1x2x8x32xf32>
func.func @main(%x: !t) -> !two {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  // expected-remark @below {{the concatenation is a copy: an operand is an input}}
  %y = tensor.concat dim(1) %a, %x : (!t, !t) -> !two
  return %y : !two
}
