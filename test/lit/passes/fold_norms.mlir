// RUN: %opt --fuse --bufferize --fold-norms | FileCheck %s

// The product reads the norm's input, with the sums of its weight's columns, and is the only call.
// CHECK-LABEL: func.func private @dispatch_1
// CHECK: %[[ROWS:.*]] = "nn.folded_norm"({{.*}} : (tensor<64x256xf32>, tensor<512xf32>)
// CHECK: "nn.matmul"(%[[ROWS]],
// CHECK-LABEL: func.func @main
// CHECK-NOT: @dispatch_0
// CHECK: call @dispatch_1(%arg0,
!x = tensor<64x256xf16>
module attributes {
  texelc.target = {name = "gpu", kind = "desktop", gflops = 40000.0, bandwidth_gbs = 3000.0, launch_us = 6.0,
                   features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]}
} {
  func.func @main(%x: !x) -> tensor<64x512xf16> {
    %w = "nn.weight"() {key = "w", bound = 1.0} : () -> tensor<256x512xf16>
    %n = "nn.norm"(%x) {axis = 1, epsilon = 1.0e-5, center = 1} : (!x) -> !x
    %y = "nn.matmul"(%n, %w) : (!x, tensor<256x512xf16>) -> tensor<64x512xf16>
    return %y : tensor<64x512xf16>
  }
}

// -----

// A long product would lose more than a launch.
// CHECK-LABEL: name = "long"
// CHECK-NOT: nn.folded_norm
!x = tensor<65536x256xf16>
module attributes {
  texelc.target = {name = "long", kind = "desktop", gflops = 40000.0, bandwidth_gbs = 3000.0, launch_us = 6.0,
                   features = ["ptx_async_copy", "ptx_mma", "ptx_shuffle"]}
} {
  func.func @main(%x: !x) -> tensor<65536x512xf16> {
    %w = "nn.weight"() {key = "w", bound = 1.0} : () -> tensor<256x512xf16>
    // expected-remark @below {{not folded into the products that read it: they would lose more time}}
    %n = "nn.norm"(%x) {axis = 1, epsilon = 1.0e-5, center = 1} : (!x) -> !x
    %y = "nn.matmul"(%n, %w) : (!x, tensor<256x512xf16>) -> tensor<65536x512xf16>
    return %y : tensor<65536x512xf16>
  }
}
