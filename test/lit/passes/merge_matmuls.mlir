// RUN: %opt --merge-matmuls | FileCheck %s

// CHECK-COUNT-5: "nn.matmul"
!t = tensor<4x4xf32>
func.func @main(%x: !t) -> (!t, !t, !t, !t, !t) {
  %w = "nn.weight"() {key = "w", bound = 1.0} : () -> !t
  // expected-remark @below {{not merged with its siblings: the results of more than 4}}
  %a = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %b = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %c = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %d = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %e = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  return %a, %b, %c, %d, %e : !t, !t, !t, !t, !t
}

// -----

// Two large products that meet stay apart, unless that is a gate, of which nothing else is needed.
// CHECK-COUNT-2: "nn.matmul"{{.*}} -> tensor<512x4xf32>
!t = tensor<512x4xf32>
#same = affine_map<(i, j) -> (i, j)>
func.func @main(%x: !t) -> (!t, !t) {
  %v = "nn.weight"() {key = "v", bound = 1.0} : () -> tensor<4x4xf32>
  %w = "nn.weight"() {key = "w", bound = 1.0} : () -> tensor<4x4xf32>
  // expected-remark @+2 {{would lose its epilogue}}
  // expected-remark @+2 {{would lose its epilogue}}
  %a = "nn.matmul"(%x, %v) : (!t, tensor<4x4xf32>) -> !t
  %b = "nn.matmul"(%x, %w) : (!t, tensor<4x4xf32>) -> !t
  %e = tensor.empty() : !t
  %y = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%a, %b : !t, !t) outs(%e : !t) {
  ^bb0(%p: f32, %q: f32, %out: f32):
    %m = arith.mulf %p, %q : f32
    linalg.yield %m : f32
  } -> !t
  return %y, %a : !t, !t
}
