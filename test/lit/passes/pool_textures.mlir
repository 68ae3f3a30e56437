// RUN: %opt --fuse --bufferize --assign-spaces --pool-textures --audit-memory | FileCheck %s

// The third texture takes a corner of the first one's image. The second is live with both, and needs its own.
// CHECK: %[[SMALL:.*]] = "mem.image"() : () -> memref<4x32x4xf32>
// CHECK: "mem.corner"(%[[LARGE:[0-9]+]]) : (memref<8x32x4xf32>) -> memref<1x4x8x32xf32
// CHECK: "mem.corner"(%[[SMALL]]) : (memref<4x32x4xf32>) -> memref<1x4x4x32xf32
// CHECK: "mem.corner"(%[[LARGE]]) : (memref<8x32x4xf32>) -> memref<1x4x4x32xf32
!t = tensor<1x4x8x32xf32>
!half = tensor<1x4x4x32xf32>
module attributes {texelc.options = {memory = "texture"}, texelc.target = {name = "small", kind = "cpu", max_image_width = 4096, max_image_height = 4096}} {
func.func @main(%x: !t) -> !half {
  %a = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  %b = "nn.pool"(%a) {kind = "max", kernel = [3, 1], strides = [2, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !half
  %c = "nn.pool"(%b) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!half) -> !half
  %y = "nn.pool"(%c) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!half) -> !half
  return %y : !half
}
}
