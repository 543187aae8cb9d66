"""spconv's switches, which programs read and assign. None changes what Tenon does."""

ALL_WEIGHT_IS_KRSC = SPCONV_USE_DIRECT_TABLE = SPCONV_DO_SORT = True
FILTER_HWIO = SPCONV_ALLOW_TF32 = SPCONV_FX_TRACE_MODE = False
