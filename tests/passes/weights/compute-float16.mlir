// RUN: pyqpipe opt %s --passes compute-float16 | filecheck %s

!x = !torch.vtensor<[1,2],f32>
!w = !torch.vtensor<[2,2],f32>

// CHECK-LABEL: @cheap_ops_follow_a_contraction(
func.func @cheap_ops_follow_a_contraction(%x: !x) -> !x {
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Cast"(%arg0) {{.*}}to = 10 :
  // CHECK-NEXT: [[W:%.+]] = "qpipe.weight"() {key = "w.float16"
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.MatMul"([[X]], [[W]])
  // CHECK-NEXT: [[RELU:%.+]] = torch.operator "onnx.Relu"([[Y]]) {{.*}} -> !torch.vtensor<[1,2],f16>
  // CHECK-NEXT: [[WIDE:%.+]] = torch.operator "onnx.Cast"([[RELU]]) {{.*}}to = 1 :
  // CHECK-NEXT: "onnx.Exp"([[WIDE]]) {qpipe.float32 = "its op type needs float32"
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  %relu = torch.operator "onnx.Relu"(%y) {qpipe.names = ["relu"]} : (!x) -> !x loc("relu")
  %exp = torch.operator "onnx.Exp"(%relu) {qpipe.names = ["exp"]} : (!x) -> !x loc("exp")
  return %exp : !x
}

// CHECK-LABEL: @a_large_constant_keeps_float32(
func.func @a_large_constant_keeps_float32(%x: !x) -> !x {
  // CHECK-NOT: Cast
  // CHECK: "onnx.MatMul"{{.*}}qpipe.float32 = "it reads a mask or another constant that would overflow float16"
  %w = "qpipe.weight"() {key = "w", value = 1.0e+05} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}
