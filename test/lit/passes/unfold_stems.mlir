// RUN: texelc-opt %s --unfold-stems 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix REMARK < %t

// Seven taps of three channels, and three zeros, make 24 channels. The last axis is then that of the result.
// CHECK: "nn.conv"({{.*}} pads = [3, 0], strides = [2, 1]{{.*}} (tensor<8x24x224x112xf32>, tensor<1x64x24x7x1xf32>)
// CHECK: "nn.conv"(%arg1, {{.*}} pads = [3, 3]
// REMARK: its few channels are not unfolded
module attributes {
  texelc.target = {name = "gpu", kind = "desktop", features = ["ptx_async_copy", "ptx_mma"]},
  texelc.options = {precision = "fp16"}
} {
  func.func @main(%x: tensor<8x3x224x224xf32>, %small: tensor<1x3x32x32xf32>) -> (tensor<8x64x112x112xf32>, tensor<1x64x16x16xf32>) {
    %w = "nn.weight"() {key = "w", bound = 1.0} : () -> tensor<1x64x3x7x7xf32>
    %0 = "nn.conv"(%x, %w) {strides = [2, 2], dilations = [1, 1], pads = [3, 3]} : (tensor<8x3x224x224xf32>, tensor<1x64x3x7x7xf32>) -> tensor<8x64x112x112xf32>
    %1 = "nn.conv"(%small, %w) {strides = [2, 2], dilations = [1, 1], pads = [3, 3]} : (tensor<1x3x32x32xf32>, tensor<1x64x3x7x7xf32>) -> tensor<1x64x16x16xf32>
    return %0, %1 : tensor<8x64x112x112xf32>, tensor<1x64x16x16xf32>
  }
}
