// RUN: %opt

func.func @main(%x: f32) {
  // expected-error @below {{has 1 inputs, but its definition has 0}}
  %0 = "nn.expression"(%x) {definition = {label = "A", source = "x"}} : (f32) -> f32
  return
}

// -----

func.func @main(%x: i32) {
  // expected-error @below {{needs inputs and a result of one type}}
  %0 = "nn.expression"(%x) {definition = {label = "A", inputs = [{name = "x"}], source = "x"}} : (i32) -> i32
  return
}

// -----

func.func @main(%x: f32) {
  // expected-error @below {{has a name that is no C identifier}}
  %0 = "nn.expression"(%x) {definition = {label = "A", inputs = [{name = "x)"}], source = "x"}} : (f32) -> f32
  return
}

// -----

func.func @main(%x: f32) {
  // expected-error @below {{has an invalid definition}}
  %0 = "nn.expression"(%x) {definition = {label = "A", colour = "red"}} : (f32) -> f32
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{must be inside an 'nn.custom'}}
  "nn.operand"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{needs an output, and a function or a kernel with its launch size}}
  %0 = "nn.custom"() ({ "nn.operand"(%x) : (tensor<4xf32>) -> () })
    {definition = {label = "A", inputs = [{name = "x", shape = [4]}], outputs = [{name = "y", shape = [4]}]}}
    : () -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{defines x as float32[5], but it is tensor<4xf32>}}
  %0 = "nn.custom"() ({ "nn.operand"(%x) : (tensor<4xf32>) -> () })
    {definition = {label = "A", function = "f", inputs = [{name = "x", shape = [5]}], outputs = [{name = "y", shape = [4]}]}}
    : () -> tensor<4xf32>
  return
}
