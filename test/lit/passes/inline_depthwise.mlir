// RUN: %opt --inline-depthwise | FileCheck %s

// The three taps become slices of the padded input, and only the 1×1 convolution is left.
// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK: %[[PADDED:.*]] = tensor.pad %arg0 low[0, 0, 1] high[0, 0, 1]
// CHECK: tensor.extract_slice %[[PADDED]][0, 0, 0] [1, 8, 16]
// CHECK: tensor.extract_slice %[[PADDED]][0, 0, 1] [1, 8, 16]
// CHECK: tensor.extract_slice %[[PADDED]][0, 0, 2] [1, 8, 16]
// CHECK-NOT: nn.conv
// CHECK: %[[SUM:.*]] = linalg.generic
// CHECK: "nn.conv"(%[[SUM]], %arg1)
!x = tensor<1x8x16xf32>
!w = tensor<1x8x8x1xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: !x, %w: !w) -> !x {
    %d = "nn.weight"() {bound = 1.0, key = "d"} : () -> tensor<8x1x1x3xf32>
    %0 = "nn.conv"(%x, %d) {dilations = [1], pads = [1], strides = [1]} : (!x, tensor<8x1x1x3xf32>) -> !x
    %1 = "nn.conv"(%0, %w) {dilations = [1], pads = [0], strides = [1]} : (!x, !w) -> !x
    return %1 : !x
  }
}

// -----

// Here computing again would take longer than the launch that it saves.
// CHECK-LABEL: texelc.target
// CHECK: "nn.conv"(%arg0,
!x = tensor<1x8x4000000xf32>
!w = tensor<1x8x8x1xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: !x, %w: !w) -> !x {
    %d = "nn.weight"() {bound = 1.0, key = "d"} : () -> tensor<8x1x1x3xf32>
    // expected-remark @below {{would take longer than a launch}}
    %0 = "nn.conv"(%x, %d) {dilations = [1], pads = [1], strides = [1]} : (!x, tensor<8x1x1x3xf32>) -> !x
    %1 = "nn.conv"(%0, %w) {dilations = [1], pads = [0], strides = [1]} : (!x, !w) -> !x
    return %1 : !x
  }
}

// -----

// A wider reader would compute each element again for each of its taps.
// CHECK-LABEL: texelc.target
// CHECK: "nn.conv"(%arg0,
!x = tensor<1x8x16xf32>
!w = tensor<1x8x8x3xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: !x, %w: !w) -> !x {
    %d = "nn.weight"() {bound = 1.0, key = "d"} : () -> tensor<8x1x1x3xf32>
    // expected-remark @below {{no 1×1 convolution alone reads it}}
    %0 = "nn.conv"(%x, %d) {dilations = [1], pads = [1], strides = [1]} : (!x, tensor<8x1x1x3xf32>) -> !x
    %1 = "nn.conv"(%0, %w) {dilations = [1], pads = [1], strides = [1]} : (!x, !w) -> !x
    return %1 : !x
  }
}

// -----

// A CPU's launches are too cheap.
// CHECK-LABEL: texelc.target
// CHECK: "nn.conv"(%arg0,
!x = tensor<1x8x16xf32>
!w = tensor<1x8x8x1xf32>
module attributes {texelc.target = "cpu"} {
  func.func @main(%x: !x, %w: !w) -> !x {
    %d = "nn.weight"() {bound = 1.0, key = "d"} : () -> tensor<8x1x1x3xf32>
    %0 = "nn.conv"(%x, %d) {dilations = [1], pads = [1], strides = [1]} : (!x, tensor<8x1x1x3xf32>) -> !x
    %1 = "nn.conv"(%0, %w) {dilations = [1], pads = [0], strides = [1]} : (!x, !w) -> !x
    return %1 : !x
  }
}

// -----

// So is a stage of a chain.
// CHECK-LABEL: texelc.target
// CHECK: "nn.conv"(%arg0,
!x = tensor<1x8x16xf32>
!w = tensor<1x8x8x1xf32>
module attributes {texelc.target = {name = "gpu", kind = "desktop", gflops = 1.0e4, features = ["ptx_chains"]}} {
  func.func @main(%x: !x, %w: !w) -> !x {
    %d = "nn.weight"() {bound = 1.0, key = "d"} : () -> tensor<8x1x1x3xf32>
    %0 = "nn.conv"(%x, %d) {dilations = [1], pads = [1], strides = [1]} : (!x, tensor<8x1x1x3xf32>) -> !x
    %1 = "nn.conv"(%0, %w) {dilations = [1], pads = [0], strides = [1]} : (!x, !w) -> !x
    return %1 : !x
  }
}
