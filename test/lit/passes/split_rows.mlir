// RUN: %opt --split-rows | FileCheck %s

// 128 elements make a part, and each part gives two numbers.
// CHECK-LABEL: tensor<2x262144xf32>
// CHECK: "nn.summarise"(%arg0) {{.*}}kind = "softmax"{{.*}} -> tensor<2x4096xf32>
// CHECK: "nn.merge_summaries"({{.*}} -> tensor<2x2xf32>
// CHECK-NOT: nn.softmax
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: tensor<2x262144xf32>) -> tensor<2x262144xf32> {
    %y = "nn.softmax"(%x) {axis = 1, log = false} : (tensor<2x262144xf32>) -> tensor<2x262144xf32>
    return %y : tensor<2x262144xf32>
  }
}

// -----

// Short rows stay in one launch.
// CHECK-LABEL: tensor<512x1024xf32>
// CHECK-NEXT: "nn.softmax"(%arg0)
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: tensor<512x1024xf32>) -> tensor<512x1024xf32> {
    %y = "nn.softmax"(%x) {axis = 1, log = false} : (tensor<512x1024xf32>) -> tensor<512x1024xf32>
    return %y : tensor<512x1024xf32>
  }
}

// -----

// Beside convolutions, a short group of channels is walked pixel by pixel.
// CHECK-LABEL: tensor<1x16x5x5xf32>
// CHECK: "nn.reshape"{{.*}}(tensor<1x2x25x8xf32>) -> tensor<1x2x200xf32>
// CHECK-NEXT: "nn.norm"
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: tensor<1x16x5x5xf32>, %w: tensor<1x16x16x1x1xf32>) -> tensor<1x2x200xf32> {
    %c = "nn.conv"(%x, %w) {strides = [1, 1], dilations = [1, 1], pads = [0, 0]}
      : (tensor<1x16x5x5xf32>, tensor<1x16x16x1x1xf32>) -> tensor<1x16x5x5xf32>
    %g = "nn.reshape"(%c) : (tensor<1x16x5x5xf32>) -> tensor<1x2x200xf32>
    %y = "nn.norm"(%g) {axis = 2, epsilon = 1.0e-5, center = 1} : (tensor<1x2x200xf32>) -> tensor<1x2x200xf32>
    return %y : tensor<1x2x200xf32>
  }
}
