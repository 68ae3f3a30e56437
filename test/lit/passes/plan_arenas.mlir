// RUN: %opt --fuse --bufferize --assign-spaces --plan-arenas --audit-memory | FileCheck %s

// Each tensor takes 160 bytes, so the second starts at the next multiple of 128. The third reuses the first one's place.
// CHECK: %[[ARENA:.*]] = "mem.arena"() : () -> memref<416xi8>
// CHECK: "mem.view"(%[[ARENA]]) {offset = 0 : i64, pitch = 0 : i64}
// CHECK: "mem.view"(%[[ARENA]]) {offset = 256 : i64, pitch = 0 : i64}
// CHECK: "mem.view"(%[[ARENA]]) {offset = 0 : i64, pitch = 0 : i64}
!t = tensor<1x1x8x5xf32>
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%c) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}

// -----

// Two live tensors exceed one allocation, so there are two arenas.
// CHECK-LABEL: max_allocation = 1500
// CHECK-COUNT-2: "mem.arena"() : () -> memref<1024xi8>
!t = tensor<1x1x8x32xf32>
module attributes {texelc.target = {name = "small", kind = "cpu", max_allocation = 1500}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%c) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
}

// -----

// Rows of 60 texels are padded to 64, or 1024 bytes. Three of them end at 3072, and the next base is at 256 texels.
// CHECK-LABEL: image_from_buffer
// CHECK: "mem.arena"() : () -> memref<7168xi8>
// CHECK: {offset = 0 : i64, pitch = 1024 : i64}
// CHECK: {offset = 4096 : i64, pitch = 1024 : i64}
!t = tensor<1x4x3x60xf32>
module attributes {texelc.options = {memory = "texture"}, texelc.target = {name = "small", kind = "cpu", max_image_width = 4096, max_image_height = 4096,
    image_pitch_alignment = 64, image_base_alignment = 256, features = ["image_from_buffer"]}} {
func.func @main(%x: !t) -> !t {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %y = "nn.pool"(%c) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  return %y : !t
}
}
