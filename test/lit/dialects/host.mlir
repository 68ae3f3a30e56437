// RUN: %opt

func.func @main(%x: tensor<2xf32>) {
  // expected-error @below {{reads a fixed count of i32 or i64}}
  "host.read"(%x) {into = [], origin = "a#1"} : (tensor<2xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<1xi32>) {
  // expected-error @below {{gives its numbers to symbols, each plus a constant}}
  "host.read"(%x) {into = [#size.dim<"2*n[0:9]">], origin = "a#1"} : (tensor<1xi32>) -> ()
  return
}

// -----

func.func @main() {
  // expected-error @below {{gives one of some sizes to a symbol}}
  "host.assign"() {into = #size.dim<"n[0:9]">, choices = [], origin = "a#1", greatest = false} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs a size as its fact}}
  "host.require"() {fact = "yes", origin = "a#1"} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @below {{gives two i32}}
  %0 = "host.draw"() : () -> tensor<3xi32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{takes sizes, and gives an i1}}
  %0 = "host.positive"() {sizes = [1]} : () -> i32
  return
}

// -----

func.func @main(%x: tensor<2xf32>) {
  // expected-error @below {{cannot change a rank or a type}}
  %0 = "host.carry"(%x) : (tensor<2xf32>) -> tensor<2xi32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs the fields of a 'host.assign' in each assignment}}
  "host.update"() {assignments = [{into = 1}]} : () -> ()
  return
}

// -----

func.func @main(%stack: tensor<4x2xf32>, %row: tensor<3xf32>) {
  // expected-error @below {{needs a row of its stack, and gives that stack}}
  %0 = "host.append"(%stack, %row) {position = 0} : (tensor<4x2xf32>, tensor<3xf32>) -> tensor<4x2xf32>
  return
}
