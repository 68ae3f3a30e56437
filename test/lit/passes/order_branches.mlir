// RUN: %opt --fuse --bufferize --order-branches | FileCheck %s

// In the model's order both wide tensors are live at once. Finishing one branch first halves the peak.
// CHECK-LABEL: func.func @main
// CHECK: call @dispatch_0
// CHECK-NEXT: call @dispatch_2
// CHECK-NEXT: call @dispatch_1
// CHECK-NEXT: call @dispatch_3
!narrow = tensor<8x4xf32>
!wide = tensor<8x256xf32>
!up = tensor<4x256xf32>
!down = tensor<256x4xf32>
func.func @main(%x: !narrow, %z: !narrow, %up: !up, %down: !down) -> (!narrow, !narrow) {
  %a = "nn.matmul"(%x, %up) : (!narrow, !up) -> !wide
  %b = "nn.matmul"(%z, %up) : (!narrow, !up) -> !wide
  %p = "nn.matmul"(%a, %down) : (!wide, !down) -> !narrow
  %q = "nn.matmul"(%b, %down) : (!wide, !down) -> !narrow
  return %p, %q : !narrow, !narrow
}

// -----

// Depth first would keep the wide result of the first branch while the second one peaks. The second goes first.
// CHECK-LABEL: func.func @main
// CHECK: call @dispatch_1
// CHECK-NEXT: call @dispatch_2
// CHECK-NEXT: call @dispatch_0
// CHECK-NEXT: call @dispatch_3
!narrow = tensor<8x4xf32>
!wide = tensor<8x256xf32>
!up = tensor<4x256xf32>
!down = tensor<256x4xf32>
!tall = tensor<256x8xf32>
!result = tensor<256x4xf32>
func.func @main(%x: !narrow, %up: !up, %down: !down, %flat: tensor<4x8xf32>) -> !result {
  %a = "nn.matmul"(%down, %flat) : (!down, tensor<4x8xf32>) -> !tall
  %b = "nn.matmul"(%x, %up) : (!narrow, !up) -> !wide
  %c = "nn.matmul"(%b, %down) : (!wide, !down) -> !narrow
  %y = "nn.matmul"(%a, %c) : (!tall, !narrow) -> !result
  return %y : !result
}

// -----

// An order that cannot be bettered stays.
// CHECK-LABEL: func.func @main
// CHECK: call @dispatch_0
// CHECK: call @dispatch_1
// CHECK: call @dispatch_2
// CHECK: call @dispatch_3
!narrow = tensor<8x4xf32>
!wide = tensor<8x256xf32>
!up = tensor<4x256xf32>
!down = tensor<256x4xf32>
func.func @main(%x: !narrow, %z: !narrow, %up: !up, %down: !down) -> (!narrow, !narrow) {
  %b = "nn.matmul"(%z, %up) : (!narrow, !up) -> !wide
  %q = "nn.matmul"(%b, %down) : (!wide, !down) -> !narrow
  %a = "nn.matmul"(%x, %up) : (!narrow, !up) -> !wide
  %p = "nn.matmul"(%a, %down) : (!wide, !down) -> !narrow
  return %p, %q : !narrow, !narrow
}
