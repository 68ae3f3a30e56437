// RUN: %opt --link-experts | FileCheck %s

// Both products of a mixture follow the same links.
// CHECK-LABEL: @main
// CHECK: %[[LINKS:.*]] = linalg.generic{{.*}}tensor<9x2xi32>
// CHECK-NOT: linalg.generic
// CHECK: "nn.expert_matmul"(%arg0, %arg1, %arg2, %[[LINKS]])
// CHECK-NEXT: "nn.expert_matmul"(%{{.*}}, %arg1, %arg2, %[[LINKS]])
func.func @main(%x: tensor<9x8xf32>, %w: tensor<4x8x8xf32>, %experts: tensor<9xi32>) -> tensor<9x8xf32> {
  %t = "nn.expert_matmul"(%x, %w, %experts) {operandSegmentSizes = array<i32: 1, 1, 1, 0>}
    : (tensor<9x8xf32>, tensor<4x8x8xf32>, tensor<9xi32>) -> tensor<9x8xf32>
  %y = "nn.expert_matmul"(%t, %w, %experts) {operandSegmentSizes = array<i32: 1, 1, 1, 0>}
    : (tensor<9x8xf32>, tensor<4x8x8xf32>, tensor<9xi32>) -> tensor<9x8xf32>
  return %y : tensor<9x8xf32>
}

// -----

// The two rows of one token never share an expert.
// CHECK-LABEL: @main
// CHECK-NEXT: "nn.expert_matmul"(%arg0, %arg1, %arg2)
func.func @main(%x: tensor<2x8xf32>, %w: tensor<4x8x8xf32>, %experts: tensor<2xi32>) -> tensor<2x8xf32> {
  %y = "nn.expert_matmul"(%x, %w, %experts) {operandSegmentSizes = array<i32: 1, 1, 1, 0>}
    : (tensor<2x8xf32>, tensor<4x8x8xf32>, tensor<2xi32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}
