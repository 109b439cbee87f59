// RUN: pyqpipe opt %s --passes 'lower-onnx{native},tidy-host,fuse-loops,link-kernels' | filecheck %s

!x = !torch.vtensor<[4,32],f32>

// Equal kernels have one function. Its sizes are fixed, so it takes no numbers.
// CHECK: "hal.executable"
// CHECK: constants = 0
// CHECK-COUNT-1: llvm.func @loops_0
// CHECK-NOT: {{llvm.func|stream.executable}}
// CHECK-COUNT-2: @kernels_0::@native::@loops_0
func.func @twice(%x: !x, %other: !x) -> (!x, !x) {
  %a = torch.operator "onnx.Relu"(%x) : (!x) -> !x
  %b = torch.operator "onnx.Relu"(%other) : (!x) -> !x
  return %a, %b : !x, !x
}
