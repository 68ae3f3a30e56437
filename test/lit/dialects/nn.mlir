// RUN: %opt

// Each rule of each verifier of the nn dialect, broken once.

func.func @main() {
  // expected-error @below {{needs a key}}
  %0 = "nn.weight"() {bound = 1.0, key = ""} : () -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> tensor<4xf32>
  // expected-error @below {{must be a reshape or transpose of one constant}}
  %0 = "nn.derive"(%w) {axes = [], kind = "add", operandSegmentSizes = array<i32: 1, 0>} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @below {{needs constant operands}}
  %0 = "nn.derive"(%a) {axes = [], kind = "reshape", operandSegmentSizes = array<i32: 1, 0>} : (tensor<4xf32>) -> tensor<2x2xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @below {{must keep the number and type of elements}}
  %0 = "nn.reshape"(%a) : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>, %b: tensor<4x2x3xf32>) {
  // expected-error @below {{needs an input [N, C, ...] and a weight [G, O, I, ...]}}
  %0 = "nn.conv"(%a, %b) {dilations = [1], pads = [0], strides = [1]} : (tensor<1x2x8xf32>, tensor<4x2x3xf32>) -> tensor<1x4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>, %b: tensor<1x4x2x3xf32>) {
  // expected-error @below {{for each of its 1 spatial axes}}
  %0 = "nn.conv"(%a, %b) {dilations = [1], pads = [0, 0], strides = [1]} : (tensor<1x2x8xf32>, tensor<1x4x2x3xf32>) -> tensor<1x4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>, %b: tensor<1x4x2x3xf32>) {
  // expected-error @below {{needs positive kernel sizes, strides and dilations}}
  %0 = "nn.conv"(%a, %b) {dilations = [1], pads = [0], strides = [0]} : (tensor<1x2x8xf32>, tensor<1x4x2x3xf32>) -> tensor<1x4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>, %b: tensor<1x4x2x3xf32>) {
  // expected-error @below {{cannot change the batch size}}
  %0 = "nn.conv"(%a, %b) {dilations = [1], pads = [0], strides = [1]} : (tensor<1x2x8xf32>, tensor<1x4x2x3xf32>) -> tensor<2x4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x3x8xf32>, %b: tensor<1x4x2x3xf32>) {
  // expected-error @below {{cannot take 3 channels to 4}}
  %0 = "nn.conv"(%a, %b) {dilations = [1], pads = [0], strides = [1]} : (tensor<1x3x8xf32>, tensor<1x4x2x3xf32>) -> tensor<1x4x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>) {
  // expected-error @below {{must be of kind "max" or "sum"}}
  %0 = "nn.pool"(%a) {kernel = [3], kind = "mean", dilations = [1], pads = [0], strides = [1]} : (tensor<1x2x8xf32>) -> tensor<1x2x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>) {
  // expected-error @below {{needs positive kernel sizes}}
  %0 = "nn.pool"(%a) {kernel = [0], kind = "max", dilations = [1], pads = [0], strides = [1]} : (tensor<1x2x8xf32>) -> tensor<1x2x6xf32>
  return
}

// -----

func.func @main(%a: tensor<1x2x8xf32>) {
  // expected-error @below {{cannot change the number of channels}}
  %0 = "nn.pool"(%a) {kernel = [3], kind = "max", dilations = [1], pads = [0], strides = [1]} : (tensor<1x2x8xf32>) -> tensor<1x3x6xf32>
  return
}

// -----

func.func @main(%a: tensor<2x3xf32>, %b: tensor<4x5xf32>) {
  // expected-error @below {{cannot multiply (2, 3) by (4, 5) into (2, 5)}}
  %0 = "nn.matmul"(%a, %b) : (tensor<2x3xf32>, tensor<4x5xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @main(%a: tensor<2x2x3xf32>, %b: tensor<3x3x5xf32>) {
  // expected-error @below {{cannot multiply}}
  %0 = "nn.matmul"(%a, %b) : (tensor<2x2x3xf32>, tensor<3x3x5xf32>) -> tensor<3x2x5xf32>
  return
}

// -----

func.func @main(%a: tensor<4xi32>) {
  // expected-error @below {{needs one floating-point type for input and result}}
  %0 = "nn.softmax"(%a) {axis = 0, log = 0} : (tensor<4xi32>) -> tensor<4xi32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @below {{has no axis 1}}
  %0 = "nn.softmax"(%a) {axis = 1, log = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @below {{has no axis -1}}
  %0 = "nn.norm"(%a) {axis = -1, center = 1, epsilon = 0.1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x8xf32>, %b: tensor<3x4xf32>, %c: tensor<3x8xf32>) {
  // expected-error @below {{cannot attend with (2, 8) over (3, 4)}}
  %0 = "nn.attention"(%a, %b, %c) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (tensor<2x8xf32>, tensor<3x4xf32>, tensor<3x8xf32>) -> tensor<2x8xf32>
  return
}

// -----

func.func @main(%a: tensor<2x8xf32>, %b: tensor<3x8xf32>, %c: tensor<3x8xf32>, %d: tensor<3x2xf32>) {
  // expected-error @below {{needs a bias that broadcasts to the scores}}
  %0 = "nn.attention"(%a, %b, %c, %d) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0>} : (tensor<2x8xf32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<3x2xf32>) -> tensor<2x8xf32>
  return
}

// -----

func.func @main(%a: tensor<8x1xf32>, %b: tensor<2x1xi32>, %c: tensor<2x1xf32>) {
  // expected-error @below {{has the unknown kind 'xor'}}
  %0 = "nn.scatter"(%a, %b, %c) {kind = "xor"} : (tensor<8x1xf32>, tensor<2x1xi32>, tensor<2x1xf32>) -> tensor<8x1xf32>
  return
}

// -----

func.func @main(%a: tensor<8x1xf32>, %b: tensor<2x1xi32>, %c: tensor<2x1xf16>) {
  // expected-error @below {{needs an input, updates and result of one element type}}
  %0 = "nn.scatter"(%a, %b, %c) {kind = "set"} : (tensor<8x1xf32>, tensor<2x1xi32>, tensor<2x1xf16>) -> tensor<8x1xf32>
  return
}

// -----

func.func @main(%a: tensor<8x1xf32>, %b: tensor<3x1xi32>, %c: tensor<2x1xf32>) {
  // expected-error @below {{needs one i32 position for each update}}
  %0 = "nn.scatter"(%a, %b, %c) {kind = "set"} : (tensor<8x1xf32>, tensor<3x1xi32>, tensor<2x1xf32>) -> tensor<8x1xf32>
  return
}

// -----

func.func @main(%a: tensor<8x4xf32>, %b: tensor<2x1xi32>, %c: tensor<2x3xf32>) {
  // expected-error @below {{needs updates that differ from the input in their number of rows alone}}
  %0 = "nn.scatter"(%a, %b, %c) {kind = "set"} : (tensor<8x4xf32>, tensor<2x1xi32>, tensor<2x3xf32>) -> tensor<8x4xf32>
  return
}

// -----

func.func @main(%rows: tensor<2x3xf32>, %starts: tensor<1xi32>) {
  // expected-error @below {{cannot write (2, 3) into (9, 4) along axis 0}}
  %0 = "nn.write_rows"(%rows, %starts) {axis = 0, state = 0} : (tensor<2x3xf32>, tensor<1xi32>) -> tensor<9x4xf32>
  return
}

// -----

func.func @main(%index: i64, %holds: i1) {
  // expected-error @below {{needs the kind "index" for an integer}}
  %0 = "nn.check"(%index, %holds) {kind = "overflow", rule = ""} : (i64, i1) -> i64
  return
}

// -----

func.func @main(%index: i64) {
  // expected-error @below {{and an i1}}
  %0 = "nn.check"(%index, %index) {kind = "index", rule = ""} : (i64, i64) -> i64
  return
}

// -----

func.func @main(%rows: tensor<2x3xf32>, %lines: tensor<1xi32>) {
  // expected-error @below {{one i32 line for each}}
  %0 = "nn.write_lines"(%rows, %lines) {state = 0} : (tensor<2x3xf32>, tensor<1xi32>) -> tensor<9x3xf32>
  return
}

// -----

func.func @main(%x: tensor<2x3x4xf32>, %lengths: tensor<3xi32>) {
  // expected-error @below {{one i32 length for each index}}
  %0 = "nn.ragged_attention"(%x, %x, %x, %lengths) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0>}
    : (tensor<2x3x4xf32>, tensor<2x3x4xf32>, tensor<2x3x4xf32>, tensor<3xi32>) -> tensor<2x3x4xf32>
  return
}

// -----

func.func @main(%x: tensor<2x8xf32>, %w: tensor<4x8x8xf32>, %experts: tensor<3xi32>) {
  // expected-error @below {{one i32 expert for each row}}
  %0 = "nn.expert_matmul"(%x, %w, %experts) {operandSegmentSizes = array<i32: 1, 1, 1, 0>}
    : (tensor<2x8xf32>, tensor<4x8x8xf32>, tensor<3xi32>) -> tensor<2x8xf32>
  return
}
