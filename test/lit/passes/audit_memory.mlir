// RUN: %opt --audit-memory

// A right cascade.
!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 5, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func private @b(%in: !r, %out: !m, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 4}} {
  %x = "mem.read"(%in) : (!r) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  %c8 = arith.constant 8 : index
  call @a(%x, %ring, %c0, %c5) : (!m, !r, index, index) -> ()
  call @b(%ring, %y, %c0, %c4) : (!r, !m, index, index) -> ()
  call @a(%x, %ring, %c5, %c8) : (!m, !r, index, index) -> ()
  call @b(%ring, %y, %c4, %c8) : (!r, !m, index, index) -> ()
  return
}

// -----

// A halo that is one row short.
!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 5, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func private @b(%in: !r, %out: !m, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 4}} {
  %x = "mem.read"(%in) : (!r) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  call @a(%x, %ring, %c0, %c4) : (!m, !r, index, index) -> ()
  // expected-error @below {{reads a row that is not written yet}}
  call @b(%ring, %y, %c0, %c4) : (!r, !m, index, index) -> ()
  return
}

// -----

// A writer that runs one row too far ahead.
!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 5, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func private @b(%in: !r, %out: !m, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 4}} {
  %x = "mem.read"(%in) : (!r) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  %c6 = arith.constant 6 : index
  call @a(%x, %ring, %c0, %c5) : (!m, !r, index, index) -> ()
  call @a(%x, %ring, %c5, %c6) : (!m, !r, index, index) -> ()
  // expected-error @below {{reads a row that its ring no longer holds}}
  call @b(%ring, %y, %c0, %c4) : (!r, !m, index, index) -> ()
  return
}

// -----

!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 5, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  %c8 = arith.constant 8 : index
  call @a(%x, %ring, %c0, %c5) : (!m, !r, index, index) -> ()
  // expected-error @below {{computes rows 4 to 8, where at most 5 from row 5 are due}}
  call @a(%x, %ring, %c4, %c8) : (!m, !r, index, index) -> ()
  return
}

// -----

!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 4, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c5 = arith.constant 5 : index
  // expected-error @below {{writes a stripe that its ring cannot hold}}
  call @a(%x, %ring, %c0, %c5) : (!m, !r, index, index) -> ()
  return
}

// -----

!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
!r = memref<1x1x8x32xf32, #mem.layout<{ring = 5, ring_axis = 2}>>
func.func private @a(%in: !m, %out: !r, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 5}} {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !r) -> ()
  return
}
func.func private @b(%in: !r, %out: !m, %first: index, %end: index) attributes {texelc.stripe = {axis = 2, rows = 4}} {
  %x = "mem.read"(%in) : (!r) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %ring = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !r
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  call @a(%x, %ring, %c0, %c5) : (!m, !r, index, index) -> ()
  // expected-error @below {{leaves the last rows of its result unwritten}}
  call @b(%ring, %y, %c0, %c4) : (!r, !m, index, index) -> ()
  return
}

// -----

// The first tensor ends at 1024.
!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
func.func private @pool(%in: !m, %out: !m) {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %a = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !m
  // expected-error @below {{overlaps memory that is still live}}
  %b = "mem.view"(%arena) {offset = 896, pitch = 0} : (memref<4096xi8>) -> !m
  call @pool(%x, %a) : (!m, !m) -> ()
  call @pool(%a, %b) : (!m, !m) -> ()
  return
}

// -----

!t = tensor<1x1x8x32xf32>
!m = memref<1x1x8x32xf32>
func.func private @pool(%in: !m, %out: !m) {
  %x = "mem.read"(%in) : (!m) -> !t
  %y = "nn.pool"(%x) {kind = "max", kernel = [3, 1], strides = [1, 1], dilations = [1, 1], pads = [1, 0]} : (!t) -> !t
  "mem.write"(%y, %out) : (!t, !m) -> ()
  return
}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  %a = "mem.view"(%arena) {offset = 0, pitch = 0} : (memref<4096xi8>) -> !m
  call @pool(%x, %a) : (!m, !m) -> ()
  // expected-error @below {{writes over an input, but is not marked to run in place}}
  call @pool(%a, %a) : (!m, !m) -> ()
  return
}

// -----

!m = memref<8xf32>
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  // expected-error @below {{is not aligned to 128 bytes}}
  %a = "mem.view"(%arena) {offset = 64, pitch = 0} : (memref<4096xi8>) -> !m
  return
}

// -----

!m = memref<8xf32>
func.func @main(%x: !m, %y: !m) {
  // expected-error @below {{has no place}}
  %a = "mem.alloc"() : () -> !m
  return
}

// -----

!m = memref<8xf32>
module attributes {texelc.options = {memory_budget = 4095}} {
// expected-error @below {{the plan takes 4096 bytes, which exceeds the memory_budget of 4095}}
func.func @main(%x: !m, %y: !m) {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  return
}
}

// -----

!i = memref<1x4x2x60xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 60}>>
module attributes {texelc.target = "adreno-650"} {
func.func @main() {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  // expected-error @below {{has a pitch that is no multiple of 64 pixels}}
  %i = "mem.view"(%arena) {offset = 0, pitch = 960} : (memref<4096xi8>) -> !i
  return
}
}

// -----

!i = memref<1x4x2x60xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 60}>>
module attributes {texelc.target = "adreno-650"} {
func.func @main() {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  // expected-error @below {{has a base that is no multiple of 64 pixels}}
  %i = "mem.view"(%arena) {offset = 512, pitch = 1024} : (memref<4096xi8>) -> !i
  return
}
}

// -----

!i = memref<1x4x2x60xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 60}>>
module attributes {texelc.target = "cpu"} {
func.func @main() {
  %arena = "mem.arena"() : () -> memref<4096xi8>
  // expected-error @below {{is an image over the arena, which the target lacks}}
  %i = "mem.view"(%arena) {offset = 0, pitch = 1024} : (memref<4096xi8>) -> !i
  return
}
}
