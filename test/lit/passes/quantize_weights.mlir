// RUN: %opt --quantize-weights | FileCheck %s

module attributes {texelc.options = {quantize = "int4"}} {
  func.func @main(%x: tensor<1x64xf32>) -> tensor<1x8xf32> {
    %large = "nn.weight"() {key = "a", bound = 1.0} : () -> tensor<64x128xf32>
    %small = "nn.weight"() {key = "b", bound = 1.0} : () -> tensor<128x8xf32>
    // CHECK: %[[W:.*]] = "nn.dequantize"{{.*}}blocks = [32, 1]{{.*}}zero = 8{{.*}}(tensor<64x128xi4>, tensor<2x128xf32>)
    // CHECK: "nn.matmul"(%arg0, %[[W]])
    %t = "nn.matmul"(%x, %large) : (tensor<1x64xf32>, tensor<64x128xf32>) -> tensor<1x128xf32>
    // CHECK-NOT: nn.dequantize
    // expected-remark @below {{its weight is not quantised: it has fewer than 4096 elements}}
    %y = "nn.matmul"(%t, %small) : (tensor<1x128xf32>, tensor<128x8xf32>) -> tensor<1x8xf32>
    return %y : tensor<1x8xf32>
  }
}
