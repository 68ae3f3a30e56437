// RUN: %opt --form-regions | FileCheck %s

// A chain of friendly dispatches is one region.
// CHECK-LABEL: func.func private @region_0
// CHECK-NEXT: call @softmax
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK: func.func @main
// CHECK-NEXT: call @region_0(%arg0)
// CHECK-NEXT: return
!t = tensor<4x4xf32>
func.func private @softmax(%x: !t) -> !t {
  %0 = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  return %0 : !t
}
func.func private @matmul(%a: !t, %b: !t) -> !t {
  %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}
func.func @main(%x: !t) -> !t {
  %a = call @softmax(%x) : (!t) -> !t
  %b = call @matmul(%a, %x) : (!t, !t) -> !t
  return %b : !t
}

// -----

// An op that ACL lacks cuts a chain in two.
// CHECK-LABEL: func.func private @region_0
// CHECK-NEXT: call @softmax
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK: func.func private @region_1
// CHECK-NEXT: call @softmax
// CHECK-NEXT: return
// CHECK: func.func @main
// CHECK-NEXT: %[[B:.*]] = call @region_0(%arg0)
// CHECK-NEXT: %[[C:.*]] = call @attention(%[[B]])
// CHECK-NEXT: %[[D:.*]] = call @region_1(%[[C]])
// CHECK-NEXT: return %[[D]]
!t = tensor<4x4xf32>
func.func private @softmax(%x: !t) -> !t {
  %0 = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  return %0 : !t
}
func.func private @matmul(%a: !t, %b: !t) -> !t {
  %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}
func.func private @attention(%x: !t) -> !t {
  %0 = "nn.attention"(%x, %x, %x) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!t, !t, !t) -> !t
  return %0 : !t
}
func.func @main(%x: !t) -> !t {
  %a = call @softmax(%x) : (!t) -> !t
  %b = call @matmul(%a, %a) : (!t, !t) -> !t
  // expected-remark @below {{outside the ACL regions: ACL has no such operator}}
  %c = call @attention(%b) : (!t) -> !t
  %d = call @softmax(%c) : (!t) -> !t
  return %d : !t
}

// -----

// A diamond: a feeds b and c, and both feed d. Were a and d in one region, it would both feed and need c.
// CHECK-LABEL: func.func private @region_0
// CHECK-NEXT: %[[INNER_A:.*]] = call @softmax(%arg0)
// CHECK-NEXT: %[[INNER_B:.*]] = call @softmax(%[[INNER_A]])
// CHECK-NEXT: return %[[INNER_A]], %[[INNER_B]]
// CHECK: func.func private @region_1
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK: func.func @main
// CHECK-NEXT: %[[AB:.*]]:2 = call @region_0(%arg0)
// CHECK-NEXT: %[[C:.*]] = call @attention(%[[AB]]#0)
// CHECK-NEXT: %[[D:.*]] = call @region_1(%[[AB]]#1, %[[C]])
// CHECK-NEXT: return %[[D]]
!t = tensor<4x4xf32>
func.func private @softmax(%x: !t) -> !t {
  %0 = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  return %0 : !t
}
func.func private @matmul(%a: !t, %b: !t) -> !t {
  %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}
func.func private @attention(%x: !t) -> !t {
  %0 = "nn.attention"(%x, %x, %x) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!t, !t, !t) -> !t
  return %0 : !t
}
func.func @main(%x: !t) -> !t {
  %a = call @softmax(%x) : (!t) -> !t
  // expected-remark @below {{outside the ACL regions: ACL has no such operator}}
  %c = call @attention(%a) : (!t) -> !t
  %b = call @softmax(%a) : (!t) -> !t
  %d = call @matmul(%b, %c) : (!t, !t) -> !t
  return %d : !t
}

// -----

// Here c does not depend on a, so it moves ahead and one region is enough.
// CHECK-LABEL: func.func private @region_0
// CHECK-NEXT: call @softmax
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK-NEXT: }
// CHECK-NEXT: func.func @main
// CHECK-NEXT: %[[C:.*]] = call @attention(%arg0)
// CHECK-NEXT: call @region_0(%arg0, %[[C]])
// CHECK-NEXT: return
!t = tensor<4x4xf32>
func.func private @softmax(%x: !t) -> !t {
  %0 = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  return %0 : !t
}
func.func private @matmul(%a: !t, %b: !t) -> !t {
  %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}
func.func private @attention(%x: !t) -> !t {
  %0 = "nn.attention"(%x, %x, %x) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!t, !t, !t) -> !t
  return %0 : !t
}
func.func @main(%x: !t) -> !t {
  %a = call @softmax(%x) : (!t) -> !t
  // expected-remark @below {{outside the ACL regions: ACL has no such operator}}
  %c = call @attention(%x) : (!t) -> !t
  %d = call @matmul(%a, %c) : (!t, !t) -> !t
  return %d : !t
}

// -----

// Each of the other rules, broken once. No region forms.
// CHECK-LABEL: func.func private @rank
// CHECK-NOT: @region
!r = tensor<1x1x1x1x1x1x4xf32>
!d = tensor<4xf64>
!x = tensor<1x4x8xf32>
!w = tensor<2x2x2x1xf32>
func.func private @rank(%x: !r) -> !r {
  %0 = "nn.softmax"(%x) {axis = 6, log = 0} : (!r) -> !r
  return %0 : !r
}
func.func private @double(%x: !d) -> !d {
  %0 = "nn.softmax"(%x) {axis = 0, log = 0} : (!d) -> !d
  return %0 : !d
}
func.func private @grouped(%x: !x, %w: !w) -> !x {
  %0 = "nn.conv"(%x, %w) {dilations = [1], pads = [0], strides = [1]} : (!x, !w) -> !x
  return %0 : !x
}
#each = affine_map<(i, j, k) -> (i, j, k)>
func.func private @tangent(%x: !x) -> !x {
  %empty = tensor.empty() : !x
  %0 = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%x : !x) outs(%empty : !x) {
  ^bb0(%in: f32, %out: f32):
    %1 = math.tan %in : f32
    linalg.yield %1 : f32
  } -> !x
  return %0 : !x
}
func.func @main(%r: !r, %d: !d, %x: !x, %w: !w) -> (!r, !d, !x) {
  // expected-remark @below {{ACL tensors have at most 6 dimensions}}
  %0 = call @rank(%r) : (!r) -> !r
  // expected-remark @below {{ACL computes on no 64-bit tensors}}
  %1 = call @double(%d) : (!d) -> !d
  // expected-remark @below {{ACL has no grouped convolution in NHWC other than depthwise}}
  %2 = call @grouped(%x, %w) : (!x, !w) -> !x
  // expected-remark @below {{ACL has no such pointwise function}}
  %3 = call @tangent(%2) : (!x) -> !x
  return %0, %1, %3 : !r, !d, !x
}
