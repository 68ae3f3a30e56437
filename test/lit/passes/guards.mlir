// RUN: %opt --plan-arenas | FileCheck %s

// A plan that need not serve all its sizes gets a guard for its budget, on the stretch that scales its arena.
// CHECK: guards = [#size.dim<"-{{[0-9]+}}*stretch0[{{.*}}]+4096">]
!rows = memref<64x256xf32, #mem.layout<{extents = [#size.dim<"n[1:64]">, 256]}>>
module attributes {texelc.generality = {typical = {n = 2}, serves_all = false}, texelc.options = {memory_budget = 4096}} {
  func.func private @step(!rows, !rows)
  func.func @main(%x: !rows, %y: !rows) {
    %t = "mem.alloc"() : () -> !rows
    call @step(%x, %t) : (!rows, !rows) -> ()
    call @step(%t, %y) : (!rows, !rows) -> ()
    return
  }
}
