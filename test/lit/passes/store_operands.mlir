// RUN: %opt --store-operands | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK: tensor.pad %arg0
// CHECK: } {texelc.stored}
// With few columns, the product would gain less than the copy costs.
// CHECK: tensor.pad %arg0
// CHECK-NOT: texelc.stored
!x = tensor<4000x512xf16>
!padded = tensor<4096x512xf16>
module attributes {
  texelc.target = {name = "gpu", kind = "desktop", gflops = 40000.0, bandwidth_gbs = 3000.0, launch_us = 6.0,
                   features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]}
} {
  func.func @main(%x: !x, %wide: tensor<512x2048xf16>, %narrow: tensor<512x32xf16>)
      -> (tensor<4096x2048xf16>, tensor<4096x32xf16>) {
    %zero = arith.constant 0.0 : f16
    %a = tensor.pad %x low[0, 0] high[96, 0] { ^bb0(%i: index, %j: index): tensor.yield %zero : f16 } : !x to !padded
    %y = "nn.matmul"(%a, %wide) : (!padded, tensor<512x2048xf16>) -> tensor<4096x2048xf16>
    %b = tensor.pad %x low[96, 0] high[0, 0] { ^bb0(%i: index, %j: index): tensor.yield %zero : f16 } : !x to !padded
    %z = "nn.matmul"(%b, %narrow) : (!padded, tensor<512x32xf16>) -> tensor<4096x32xf16>
    return %y, %z : tensor<4096x2048xf16>, tensor<4096x32xf16>
  }
}

// -----

// One copy in half serves the first two products. The others read the input itself: one has so large a weight, and one
// an output, that tiny inputs would count. The product of %few waits for its weight anyway.
// CHECK-LABEL: func.func @main
// CHECK: %[[COPY:.*]] = linalg.generic {{.*}} ins(%arg0 {{.*}}texelc.stored
// CHECK-COUNT-2: "nn.matmul"(%[[COPY]],
// CHECK-COUNT-2: "nn.matmul"(%arg0,
// CHECK: "nn.matmul"(%arg1,
!x = tensor<160x768xf32>
!few = tensor<8x768xf32>
!w = tensor<768x768xf32>
module attributes {
  texelc.options = {precision = "fp16"},
  texelc.target = {name = "gpu", kind = "desktop", gflops = 40000.0, bandwidth_gbs = 3000.0, launch_us = 6.0,
                   features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]}
} {
  func.func @main(%x: !x, %few: !few) -> (!x, !x, !x, !x, !few) {
    %v = "nn.weight"() {key = "v", bound = 1.0} : () -> !w
    %w = "nn.weight"() {key = "w", bound = 1.0} : () -> !w
    %large = "nn.weight"() {key = "large", bound = 1000.0} : () -> !w
    %a = "nn.matmul"(%x, %v) : (!x, !w) -> !x
    %b = "nn.matmul"(%x, %w) : (!x, !w) -> !x
    // expected-remark @+2 {{would show the rounding of small inputs}}
    // expected-remark @+2 {{would show the rounding of small inputs}}
    %c = "nn.matmul"(%x, %large) : (!x, !w) -> !x
    %output = "nn.matmul"(%x, %v) : (!x, !w) -> !x
    // expected-remark @below {{would take longer than it saves}}
    %d = "nn.matmul"(%few, %w) : (!few, !w) -> !few
    %0 = "nn.softmax"(%a) {axis = 1, log = 0} : (!x) -> !x
    %1 = "nn.softmax"(%b) {axis = 1, log = 0} : (!x) -> !x
    %2 = "nn.softmax"(%c) {axis = 1, log = 0} : (!x) -> !x
    %3 = "nn.softmax"(%d) {axis = 1, log = 0} : (!few) -> !few
    return %0, %1, %2, %output, %3 : !x, !x, !x, !x, !few
  }
}

// -----

// A convolution along one axis would compute each element again for each tap. One of pictures keeps a patch.
// CHECK-LABEL: func.func @main
// CHECK: tensor.pad %arg0
// CHECK: } {texelc.stored}
// CHECK: tensor.pad %arg1
// CHECK-NOT: texelc.stored
!sound = tensor<1x32x65536xf16>
!picture = tensor<1x32x256x256xf16>
module attributes {
  texelc.target = {name = "gpu", kind = "desktop", gflops = 40000.0, bandwidth_gbs = 3000.0, launch_us = 6.0,
                   features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]}
} {
  func.func @main(%s: tensor<1x32x65528xf16>, %p: tensor<1x32x248x256xf16>, %v: tensor<1x32x32x9xf16>,
                  %w: tensor<1x32x32x3x3xf16>) -> (!sound, !picture) {
    %zero = arith.constant 0.0 : f16
    %a = tensor.pad %s low[0, 0, 0] high[0, 0, 8] {
      ^bb0(%i: index, %j: index, %k: index): tensor.yield %zero : f16
    } : tensor<1x32x65528xf16> to !sound
    %y = "nn.conv"(%a, %v) {dilations = [1], pads = [4], strides = [1]} : (!sound, tensor<1x32x32x9xf16>) -> !sound
    %b = tensor.pad %p low[0, 0, 0, 0] high[0, 0, 8, 0] {
      ^bb0(%i: index, %j: index, %k: index, %l: index): tensor.yield %zero : f16
    } : tensor<1x32x248x256xf16> to !picture
    %z = "nn.conv"(%b, %w) {dilations = [1, 1], pads = [1, 1], strides = [1, 1]}
      : (!picture, tensor<1x32x32x3x3xf16>) -> !picture
    return %y, %z : !sound, !picture
  }
}
