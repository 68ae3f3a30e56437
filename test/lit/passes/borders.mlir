// RUN: %opt --spaces

// A phase refuses the IR of an earlier one.
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{'nn.softmax' is not legal among calls on tensors, so bufferize cannot run}}
  %y = "nn.softmax"(%x) {axis = 0, log = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// And that of a later one.
// expected-error @below {{an argument of type memref<4xf32> is not legal among calls on tensors}}
func.func @main(%x: memref<4xf32>) {
  return
}
