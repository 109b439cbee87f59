// RUN: pyqpipe opt %s --passes lower-onnx | filecheck %s --check-prefixes CHECK,SOME
// RUN: pyqpipe opt %s --passes 'lower-onnx{everything}' | filecheck %s --check-prefixes CHECK,ALL

!fixed = !torch.vtensor<[2,3],f32>
!free = !torch.vtensor<[?,3],f32>

// IREE gets the Add of fixed sizes, which is a tested form. The one of free sizes is checked, and becomes linalg.

// CHECK: func.func @two_adds(
// SOME: "onnx.Add"
// ALL-NOT: "onnx.Add"
// ALL: linalg.generic
// CHECK: "util.status.check_ok"{{.*}}has operands that differ in size
// CHECK: linalg.generic
// CHECK: arith.addf
// CHECK-NOT: "onnx.Add"
// CHECK: return
func.func @two_adds(%a: !fixed, %x: !free, %y: !free) -> (!fixed, !free) {
  %twice = torch.operator "onnx.Add"(%a, %a) : (!fixed, !fixed) -> !fixed
  %sum = torch.operator "onnx.Add"(%x, %y) : (!free, !free) -> !free
  return %twice, %sum : !fixed, !free
}
