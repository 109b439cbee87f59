// RUN: pyqpipe opt %s --passes lower | filecheck %s --check-prefix PORTABLE
// RUN: pyqpipe opt %s --passes 'lower{isa=avx512-vnni}' | filecheck %s --check-prefix VNNI
// RUN: pyqpipe opt %s --passes 'lower{isa=sm_80}' | filecheck %s --check-prefix CUDA

!rows = !torch.vtensor<[?,64],f32>
!codes = !torch.vtensor<[?,64],ui8>
!weight = !torch.vtensor<[64,64],f32>
!weight_codes = !torch.vtensor<[64,64],si8>
!scales = !torch.vtensor<[1,64],f32>
#q = #qpipe.quant<"uint8", 0.5 : f32, 128>

// The weight stays 8-bit codes, and no op of the dialect is left.

// PORTABLE: "util.global"{{.*}}xi8>, sym_name = "[[CODES:[^"]+]]"
// PORTABLE: func.func @an_integer_matmul(
// PORTABLE-NOT: "qpipe.
// PORTABLE: "util.global.load"() {global = @[[CODES]]}
// PORTABLE: [[INPUT:%.+]] = arith.extsi {{%.+}} : i8 to i32
// PORTABLE-NEXT: [[WEIGHT:%.+]] = arith.extsi {{%.+}} : i8 to i32
// PORTABLE-NEXT: arith.muli [[INPUT]], [[WEIGHT]] : i32
// PORTABLE-NOT: "qpipe.
// PORTABLE: return

// VNNI: "util.global"{{.*}}tensor<4096xi8>
// VNNI: func.func @[[KERNEL:[a-z_0-9]+]](
// VNNI: llvm.call_intrinsic "llvm.x86.avx512.vpdpbusd.512"
// VNNI: func.func @an_integer_matmul(
// VNNI-NOT: "qpipe.
// VNNI: "flow.dispatch"{{.*}}@[[KERNEL]]
// VNNI-NOT: "qpipe.
// VNNI: return

// CUDA: "util.global"{{.*}}tensor<4096xi8>
// CUDA: func.func @[[KERNEL:[a-z_0-9]+]](
// CUDA: mma.sync
// CUDA: func.func @an_integer_matmul(
// CUDA-NOT: "qpipe.
// CUDA: "flow.dispatch"{{.*}}@[[KERNEL]]
// CUDA-NOT: "qpipe.
// CUDA: return
func.func @an_integer_matmul(%x: !rows) -> !rows {
  %w_codes = "qpipe.weight"() {key = "w_codes", value = 3} : () -> !weight_codes
  %w_scale = "qpipe.weight"() {key = "w_scale", value = 0.5} : () -> !scales
  %w = "qpipe.constexpr_affine_dequantize"(%w_codes, %w_scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!weight_codes, !scales) -> !weight
  %codes = "qpipe.quantize"(%x) {quantization = #q} : (!rows) -> !codes
  %y = "qpipe.matmul"(%codes, %w) {epilogue = [#qpipe.step<"relu", [], unit>], quantization = #q, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!codes, !weight) -> !rows
  return %y : !rows
}
