// RUN: texelc-opt %s --unfold-stems 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix REMARK < %t

// Seven taps of three channels, and eleven zeros, make 32 channels. The last axis is then that of the result.
// CHECK: "nn.conv"({{.*}} pads = [3, 0], strides = [2, 1]{{.*}} (tensor<8x32x224x112xf32>, tensor<1x64x32x7x1xf32>)
// CHECK: "nn.conv"(%arg1, {{.*}} pads = [3, 3]
// An input of the model is unfolded although its 80 channels would do, but the result of a layer is not.
// CHECK: "nn.conv"({{.*}} (tensor<1x240x6000xf32>, tensor<1x80x240x1xf32>)
// CHECK: "nn.conv"({{.*}} (tensor<1x80x6000xf32>, tensor<1x80x80x3xf32>)
// REMARK: its few channels are not unfolded
!sound = tensor<1x80x6000xf32>
module attributes {
  texelc.target = {name = "gpu", kind = "desktop", features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]},
  texelc.options = {precision = "fp16"}
} {
  func.func @main(%x: tensor<8x3x224x224xf32>, %small: tensor<1x3x32x32xf32>, %sound: !sound) -> (tensor<8x64x112x112xf32>, tensor<1x64x16x16xf32>, !sound) {
    %w = "nn.weight"() {key = "w", bound = 1.0} : () -> tensor<1x64x3x7x7xf32>
    %0 = "nn.conv"(%x, %w) {strides = [2, 2], dilations = [1, 1], pads = [3, 3]} : (tensor<8x3x224x224xf32>, tensor<1x64x3x7x7xf32>) -> tensor<8x64x112x112xf32>
    %1 = "nn.conv"(%small, %w) {strides = [2, 2], dilations = [1, 1], pads = [3, 3]} : (tensor<1x3x32x32xf32>, tensor<1x64x3x7x7xf32>) -> tensor<1x64x16x16xf32>
    %v = "nn.weight"() {key = "v", bound = 1.0} : () -> tensor<1x80x80x3xf32>
    %2 = "nn.conv"(%sound, %v) {strides = [1], dilations = [1], pads = [1]} : (!sound, tensor<1x80x80x3xf32>) -> !sound
    %3 = "nn.conv"(%2, %v) {strides = [1], dilations = [1], pads = [1]} : (!sound, tensor<1x80x80x3xf32>) -> !sound
    return %0, %1, %3 : tensor<8x64x112x112xf32>, tensor<1x64x16x16xf32>, !sound
  }
}
