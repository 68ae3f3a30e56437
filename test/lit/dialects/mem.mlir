// RUN: %opt

// Each rule of each verifier of the mem dialect, broken once.

func.func @main() {
  // expected-error @below {{has a layout with an unknown field}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{colour = 1}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has the unknown space 'tape'}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{space = "tape"}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{no permutation of its 2 axes}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{order = [0, 0]}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has a block that lies on none of its axes}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{axis = 2, block = 4}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has a ring that lies on none of its axes}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{ring = 2, ring_axis = 2}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has strides that do not give one distance for each plain axis}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{strides = [8]}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has a texture that lacks a width or whole texels}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{space = "texture", width = 2}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has a texture of neither f32 nor f16}}
  %0 = "mem.alloc"() : () -> memref<2x8xi32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>
  return
}

// -----

func.func @main(%a: memref<4xf32>) {
  // expected-error @below {{cannot hold tensor<5xf32> in memref<4xf32>}}
  %0 = "mem.read"(%a) : (memref<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf16>, %b: memref<4xf32>) {
  // expected-error @below {{cannot hold tensor<4xf16> in memref<4xf32>}}
  "mem.write"(%a, %b) : (tensor<4xf16>, memref<4xf32>) -> ()
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @below {{needs a constant operand}}
  %0 = "mem.pack"(%a) : (tensor<4xf32>) -> memref<4xf32>
  return
}

// -----

func.func @main() {
  %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> tensor<4xf32>
  // expected-error @below {{cannot hold}}
  %0 = "mem.pack"(%w) : (tensor<4xf32>) -> memref<4xi32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{must be a flat run of bytes}}
  %0 = "mem.arena"() : () -> memref<16xf32>
  return
}

// -----

func.func @main(%a: memref<64xi8>) {
  // expected-error @below {{must be a view of an arena}}
  %0 = "mem.view"(%a) {offset = 0, pitch = 0} : (memref<64xi8>) -> memref<4xf32>
  return
}

// -----

func.func @main() {
  %arena = "mem.arena"() : () -> memref<64xi8>
  // expected-error @below {{has a pitch shorter than its rows}}
  %0 = "mem.view"(%arena) {offset = 0, pitch = 16} : (memref<64xi8>) -> memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>
  return
}

// -----

func.func @main() {
  %arena = "mem.arena"() : () -> memref<64xi8>
  // expected-error @below {{does not fit in its arena}}
  %0 = "mem.view"(%arena) {offset = 52, pitch = 0} : (memref<64xi8>) -> memref<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{must be height x width x 4 of f32 or f16}}
  %0 = "mem.image"() : () -> memref<2x2x3xf32>
  return
}

// -----

func.func @main() {
  %image = "mem.image"() : () -> memref<2x2x4xf32>
  // expected-error @below {{must be a texture in a pooled image}}
  %0 = "mem.corner"(%image) : (memref<2x2x4xf32>) -> memref<2x8xf32>
  return
}

// -----

func.func @main() {
  %image = "mem.image"() : () -> memref<2x2x4xf32>
  // expected-error @below {{does not fit in its image}}
  %0 = "mem.corner"(%image) : (memref<2x2x4xf32>) -> memref<3x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>
  return
}

// -----

func.func @main(%a: memref<4xf32>, %b: memref<4xf32>) {
  // expected-error @below {{needs a packed constant and memory of the same type}}
  "mem.prefetch"(%a, %b) : (memref<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

func.func @main(%a: memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>) {
  // expected-error @below {{must be a part of a whole buffer}}
  %0 = "mem.part"(%a) : (memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>) -> memref<4xf32, #mem.layout<{strides = [1]}>>
  return
}

// -----

func.func @main(%a: memref<8xf32>) {
  // expected-error @below {{needs strides, and the element type of its whole}}
  %0 = "mem.part"(%a) : (memref<8xf32>) -> memref<4xf32>
  return
}

// -----

func.func @main(%a: memref<8xf32>) {
  // expected-error @below {{does not fit in its whole}}
  %0 = "mem.part"(%a) : (memref<8xf32>) -> memref<4xf32, #mem.layout<{strides = [1], offset = 5}>>
  return
}

// -----

func.func @main() {
  // expected-error @below {{must be a memref<1xi32>}}
  %0 = "mem.status"() : () -> memref<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{has a Winograd transform, which only a packed 3×3 filter can have}}
  %0 = "mem.alloc"() : () -> memref<2x8xf32, #mem.layout<{winograd = 1}>>
  return
}
