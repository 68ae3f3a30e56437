// RUN: %opt --fuse --bufferize --stream-weights --plan-arenas --audit-memory | FileCheck %s

// Four weights of 1 KiB in 3 KiB: one stays, and the rest alternate between two buffers. Each upload starts before the
// call ahead of its reader.
// CHECK-LABEL: weight_budget = 3072
// CHECK: %[[SLOTS:.*]] = "mem.arena"() : () -> memref<2048xi8>
// CHECK: %[[W1:.*]] = "mem.view"(%[[SLOTS]]) {offset = 0 : i64
// CHECK-NEXT: "mem.prefetch"(%{{.*}}, %[[W1]])
// CHECK-NEXT: call @dispatch_0
// CHECK-NEXT: %[[W2:.*]] = "mem.view"(%[[SLOTS]]) {offset = 1024 : i64
// CHECK-NEXT: "mem.prefetch"(%{{.*}}, %[[W2]])
// CHECK-NEXT: call @dispatch_1(%{{.*}}, %[[W1]], %{{.*}})
// CHECK-NEXT: %[[W3:.*]] = "mem.view"(%[[SLOTS]]) {offset = 0 : i64
// CHECK-NEXT: "mem.prefetch"(%{{.*}}, %[[W3]])
// CHECK-NEXT: call @dispatch_2(%{{.*}}, %[[W2]], %{{.*}})
// CHECK-NEXT: call @dispatch_3(%{{.*}}, %[[W3]], %{{.*}})
!t = tensor<1x16xf32>
!w = tensor<16x16xf32>
module attributes {texelc.options = {weight_budget = 3072}} {
func.func @main(%x: !t) -> !t {
  %w0 = "nn.weight"() {key = "w0", bound = 1.0} : () -> !w
  %w1 = "nn.weight"() {key = "w1", bound = 1.0} : () -> !w
  %w2 = "nn.weight"() {key = "w2", bound = 1.0} : () -> !w
  %w3 = "nn.weight"() {key = "w3", bound = 1.0} : () -> !w
  %a = "nn.matmul"(%x, %w0) : (!t, !w) -> !t
  %b = "nn.matmul"(%a, %w1) : (!t, !w) -> !t
  %c = "nn.matmul"(%b, %w2) : (!t, !w) -> !t
  %y = "nn.matmul"(%c, %w3) : (!t, !w) -> !t
  return %y : !t
}
}

// -----

// With room for one weight, each upload waits for the call before it.
// CHECK-LABEL: weight_budget = 1024
// CHECK: "mem.arena"() : () -> memref<1024xi8>
// CHECK: call @dispatch_0
// CHECK-NEXT: %[[W1:.*]] = "mem.view"
// CHECK-NEXT: "mem.prefetch"(%{{.*}}, %[[W1]])
// CHECK-NEXT: call @dispatch_1(%{{.*}}, %[[W1]], %{{.*}})
!t = tensor<1x16xf32>
!w = tensor<16x16xf32>
module attributes {texelc.options = {weight_budget = 1024}} {
func.func @main(%x: !t) -> !t {
  %w0 = "nn.weight"() {key = "w0", bound = 1.0} : () -> !w
  %w1 = "nn.weight"() {key = "w1", bound = 1.0} : () -> !w
  %w2 = "nn.weight"() {key = "w2", bound = 1.0} : () -> !w
  %w3 = "nn.weight"() {key = "w3", bound = 1.0} : () -> !w
  %a = "nn.matmul"(%x, %w0) : (!t, !w) -> !t
  // expected-remark @below {{it waits for its weights}}
  %b = "nn.matmul"(%a, %w1) : (!t, !w) -> !t
  // expected-remark @below {{it waits for its weights}}
  %c = "nn.matmul"(%b, %w2) : (!t, !w) -> !t
  // expected-remark @below {{it waits for its weights}}
  %y = "nn.matmul"(%c, %w3) : (!t, !w) -> !t
  return %y : !t
}
}

// -----

// CHECK-LABEL: weight_budget = 4096
// CHECK-NOT: mem.prefetch
!t = tensor<1x16xf32>
!w = tensor<16x16xf32>
module attributes {texelc.options = {weight_budget = 4096}} {
func.func @main(%x: !t) -> !t {
  %w0 = "nn.weight"() {key = "w0", bound = 1.0} : () -> !w
  %w1 = "nn.weight"() {key = "w1", bound = 1.0} : () -> !w
  %w2 = "nn.weight"() {key = "w2", bound = 1.0} : () -> !w
  %w3 = "nn.weight"() {key = "w3", bound = 1.0} : () -> !w
  %a = "nn.matmul"(%x, %w0) : (!t, !w) -> !t
  %b = "nn.matmul"(%a, %w1) : (!t, !w) -> !t
  %c = "nn.matmul"(%b, %w2) : (!t, !w) -> !t
  %y = "nn.matmul"(%c, %w3) : (!t, !w) -> !t
  return %y : !t
}
}
