; gfx950's converts of two FP4 codes, for which Triton has no function. As inline assembly, they would not get the
; waits that they need next to matrix instructions. They use only the exponent of their scale.
; Triton before 3.9 knows this file by its path alone, so rename a function that you change.

declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32 immarg)
declare <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32, float, i32 immarg)
declare <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32, float, i32 immarg)

; A byte's two values times a power of two, in bf16. Once `byte` is known, one of the four calls is left.
define i32 @gfx950_fp4_times_power(i32 %word, float %scale, i32 %byte) alwaysinline {
  %pair0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 0)
  %pair1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 1)
  %pair2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 2)
  %pair3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 3)
  %is0 = icmp eq i32 %byte, 0
  %is2 = icmp eq i32 %byte, 2
  %isLow = icmp ult i32 %byte, 2
  %low = select i1 %is0, <2 x bfloat> %pair0, <2 x bfloat> %pair1
  %high = select i1 %is2, <2 x bfloat> %pair2, <2 x bfloat> %pair3
  %pair = select i1 %isLow, <2 x bfloat> %low, <2 x bfloat> %high
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}

; The same for any scale. The chip has no bf16 multiply, so it takes three instructions.
define i32 @gfx950_fp4_times(i32 %word, float %scale, i32 %byte) alwaysinline {
  %pair0 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 0)
  %pair1 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 1)
  %pair2 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 2)
  %pair3 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 3)
  %is0 = icmp eq i32 %byte, 0
  %is2 = icmp eq i32 %byte, 2
  %isLow = icmp ult i32 %byte, 2
  %low = select i1 %is0, <2 x float> %pair0, <2 x float> %pair1
  %high = select i1 %is2, <2 x float> %pair2, <2 x float> %pair3
  %pair = select i1 %isLow, <2 x float> %low, <2 x float> %high
  %once = insertelement <2 x float> poison, float %scale, i32 0
  %twice = shufflevector <2 x float> %once, <2 x float> poison, <2 x i32> zeroinitializer
  %products = fmul <2 x float> %pair, %twice
  %rounded = fptrunc <2 x float> %products to <2 x bfloat>
  %bits = bitcast <2 x bfloat> %rounded to i32
  ret i32 %bits
}

; A byte's two values in fp16.
define i32 @gfx950_fp4_in_fp16(i32 %word, i32 %byte) alwaysinline {
  %pair0 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %word, float 1.0, i32 0)
  %pair1 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %word, float 1.0, i32 1)
  %pair2 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %word, float 1.0, i32 2)
  %pair3 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %word, float 1.0, i32 3)
  %is0 = icmp eq i32 %byte, 0
  %is2 = icmp eq i32 %byte, 2
  %isLow = icmp ult i32 %byte, 2
  %low = select i1 %is0, <2 x half> %pair0, <2 x half> %pair1
  %high = select i1 %is2, <2 x half> %pair2, <2 x half> %pair3
  %pair = select i1 %isLow, <2 x half> %low, <2 x half> %high
  %bits = bitcast <2 x half> %pair to i32
  ret i32 %bits
}
