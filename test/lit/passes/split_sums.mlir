// RUN: %opt --split-sums | FileCheck %s

// 48 compute units want 96 tiles of 64 by 64. The most parts up to that which divide the sum are 64.
// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK: "nn.matmul"({{.*}} : (tensor<64x64x1024xf32>, tensor<64x1024x64xf32>) -> tensor<64x64x64xf32>
// CHECK: iterator_types = [{{.*}}"reduction"
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%a: tensor<64x65536xf32>, %b: tensor<65536x64xf32>) -> tensor<64x64xf32> {
    %0 = "nn.matmul"(%a, %b) : (tensor<64x65536xf32>, tensor<65536x64xf32>) -> tensor<64x64xf32>
    return %0 : tensor<64x64xf32>
  }
}

// -----

// A short sum, and a product whose results fill the device, stay whole.
// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK: "nn.matmul"(%arg0, %arg1)
// CHECK-NEXT: "nn.matmul"(%arg2, %arg2)
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%a: tensor<8x4096xf32>, %b: tensor<4096x8xf32>, %c: tensor<8192x8192xf32>)
      -> (tensor<8x8xf32>, tensor<8192x8192xf32>) {
    %0 = "nn.matmul"(%a, %b) : (tensor<8x4096xf32>, tensor<4096x8xf32>) -> tensor<8x8xf32>
    %1 = "nn.matmul"(%c, %c) : (tensor<8192x8192xf32>, tensor<8192x8192xf32>) -> tensor<8192x8192xf32>
    return %0, %1 : tensor<8x8xf32>, tensor<8192x8192xf32>
  }
}

// -----

// CHECK-LABEL: texelc.target = "cpu"
// CHECK: "nn.matmul"(%arg0, %arg1)
module attributes {texelc.target = "cpu"} {
  func.func @main(%a: tensor<8x65536xf32>, %b: tensor<65536x8xf32>) -> tensor<8x8xf32> {
    %0 = "nn.matmul"(%a, %b) : (tensor<8x65536xf32>, tensor<65536x8xf32>) -> tensor<8x8xf32>
    return %0 : tensor<8x8xf32>
  }
}

// -----

// 8,209 is prime.
// CHECK-LABEL: tensor<8x8209xf32>
// CHECK-NOT: linalg.generic
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%a: tensor<8x8209xf32>, %b: tensor<8209x8xf32>) -> tensor<8x8xf32> {
    // expected-remark @below {{its 8209 terms do not divide into 16 to 32 equal parts}}
    %y = "nn.matmul"(%a, %b) : (tensor<8x8209xf32>, tensor<8209x8xf32>) -> tensor<8x8xf32>
    return %y : tensor<8x8xf32>
  }
}
