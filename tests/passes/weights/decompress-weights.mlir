// RUN: pyqpipe opt %s --passes decompress-weights | filecheck %s

!x = !torch.vtensor<[1,2],f32>
!w = !torch.vtensor<[2,2],f32>
!codes = !torch.vtensor<[2,2],si8>
!scale = !torch.vtensor<[1,2],f32>

// CHECK-LABEL: @codes_become_their_values(
func.func @codes_become_their_values(%x: !x) -> !x {
  // CHECK-NEXT: [[W:%.+]] = "qpipe.weight"() {key = "w", {{.*}}dense<{{.}}[5.000000e-01, 4.000000e+00], [1.500000e+00, 8.000000e+00]]>
  // CHECK-NEXT: "onnx.MatMul"(%arg0, [[W]])
  %codes = "qpipe.weight"() {key = "codes", value = [[1, 2], [3, 4]]} : () -> !codes loc("codes")
  %scale = "qpipe.weight"() {key = "scale", value = [0.5, 2.0]} : () -> !scale loc("scale")
  %w = "qpipe.constexpr_affine_dequantize"(%codes, %scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!codes, !scale) -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}
