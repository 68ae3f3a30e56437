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
