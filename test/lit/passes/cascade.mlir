// RUN: %opt --fuse --bufferize --cascade | FileCheck %s

// A row takes 128 bytes, so the budget allows six. Each half of the result reads five, since the other side is
// padding. The writer's first stripe is one row, which puts it one row ahead.
// CHECK-LABEL: memory_budget = 768
// CHECK: func.func private @dispatch_0({{.*}}: index, {{.*}}: index) attributes {{.*}}texelc.stripe = {axis = 2 : i64, rows = 4 : i64}}
// CHECK: func.func private @dispatch_1({{.*}}: index, {{.*}}: index) attributes {{.*}}texelc.stripe = {axis = 2 : i64, rows = 4 : i64}}
// CHECK: %[[RING:.*]] = "mem.alloc"() {{.*}}{ring = 5 : i64, ring_axis = 2 : i64}
// CHECK-NEXT: call @dispatch_0(%arg0, %[[RING]], %c0, %c1) {texelc.cascade = 0 : i64}
// CHECK-NEXT: call @dispatch_0(%arg0, %[[RING]], %c1, %c5) {texelc.cascade = 0 : i64}
// CHECK-NEXT: call @dispatch_1(%[[RING]], %arg1, %c0, %c4) {texelc.cascade = 0 : i64}
// CHECK-NEXT: call @dispatch_0(%arg0, %[[RING]], %c5, %c8) {texelc.cascade = 0 : i64}
// CHECK-NEXT: call @dispatch_1(%[[RING]], %arg1, %c4, %c8) {texelc.cascade = 0 : i64}
// CHECK-NEXT: return
!t = tensor<1x1x8x32xf32>
module attributes {texelc.options = {memory_budget = 768}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
}

// -----

// A budget that the plain plan meets changes nothing.
// CHECK-LABEL: memory_budget = 1024
// CHECK-NOT: texelc.stripe
// CHECK-NOT: ring
!t = tensor<1x1x8x32xf32>
module attributes {texelc.options = {memory_budget = 1024}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
}

// -----

// The smallest plan keeps one window: three taps, two rows apart, span five rows.
// CHECK-LABEL: optimize = "size"
// CHECK: "mem.alloc"() {{.*}}{ring = 5 : i64, ring_axis = 2 : i64}
!t = tensor<1x1x16x32xf32>
!half = tensor<1x1x8x32xf32>
module attributes {texelc.options = {optimize = "size"}} {
func.func @main(%x: !t) -> !half {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [2, 1], dilations = [2, 1], pads = [2, 0]} : (!t) -> !half
  return %y : !half
}
}

// -----

// A residual block. The addition needs row r of %a when %c reads row r + 1 of %b, which reads row r + 2 of %a. So the
// three rows of %a in the window of %b serve the addition too.
// CHECK-LABEL: optimize = "size"
// CHECK: %[[A:.*]] = "mem.alloc"() {{.*}}{ring = 3 : i64, ring_axis = 2 : i64}
// CHECK: %[[B:.*]] = "mem.alloc"() {{.*}}{ring = 3 : i64, ring_axis = 2 : i64}
// CHECK: call @dispatch_0(%arg0, %[[A]], %c2, %c3)
// CHECK-NEXT: call @dispatch_1(%[[A]], %[[B]], %c1, %c2)
// CHECK-NEXT: call @dispatch_2(%[[B]], %[[A]], %arg1, %c0, %c1)
!t = tensor<1x1x8x32xf32>
#same = affine_map<(n, c, h, w) -> (n, c, h, w)>
module attributes {texelc.options = {optimize = "size"}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %empty = tensor.empty() : !t
  %y = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%c, %a : !t, !t) outs(%empty : !t) {
  ^bb0(%v0: f32, %v1: f32, %out: f32):
    %r = arith.addf %v0, %v1 : f32
    linalg.yield %r : f32
  } -> !t
  return %y : !t
}
}

// -----

// With no budget, a tensor larger than any allocation still becomes a ring.
// CHECK-LABEL: max_allocation = 512
// CHECK: "mem.alloc"() {{.*}}{ring = 4 : i64, ring_axis = 2 : i64}
!t = tensor<1x1x8x32xf32>
module attributes {texelc.target = {name = "small", kind = "cpu", max_allocation = 512}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
}

// -----

// Softmax has no stripes, so its input stays whole.
// CHECK-LABEL: optimize = "size"
// CHECK-NOT: texelc.stripe
!t = tensor<1x1x8x32xf32>
module attributes {texelc.options = {optimize = "size"}} {
func.func @main(%x: !t) -> !t {
  // expected-remark @below {{its result is no ring: a reader needs all of it at once}}
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  // expected-remark @below {{it joins no cascade}}
  %y = "nn.softmax"(%a) {axis = 2, log = 0} : (!t) -> !t
  return %y : !t
}
}
