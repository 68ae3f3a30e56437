// RUN: %opt --pack-operands | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK: %[[COPY:.*]] = linalg.generic {{.*}} ins(%arg1 {{.*}}texelc.packed = 16
// CHECK: "nn.matmul"(%arg0, %[[COPY]])
// Few rows would not pay for the copy.
// CHECK: "nn.matmul"(%arg2, %arg1)
module attributes {texelc.target = "cpu"} {
  func.func @main(%a: tensor<128x512xf32>, %b: tensor<512x512xf32>, %few: tensor<8x512xf32>)
      -> (tensor<128x512xf32>, tensor<8x512xf32>) {
    %y = "nn.matmul"(%a, %b) : (tensor<128x512xf32>, tensor<512x512xf32>) -> tensor<128x512xf32>
    %z = "nn.matmul"(%few, %b) : (tensor<8x512xf32>, tensor<512x512xf32>) -> tensor<8x512xf32>
    return %y, %z : tensor<128x512xf32>, tensor<8x512xf32>
  }
}
