/* The kernel's top for Vitis HLS. */
#ifndef QIATTN_TOP_H
#define QIATTN_TOP_H

#include <ap_axi_sdata.h>
#include <hls_stream.h>

#include "qiattn_arithmetic.h"
#include "qiattn_kernel.h"

typedef ap_axiu<QI_LANES * QI_HALF_BITS, 0, 0, 0> qi_beat;
typedef hls::stream<qi_beat> qi_stream;

/* Answers one request packet with one reply packet. In hardware it then starts again. */
void qiattn_top(qi_stream &s_axis, qi_stream &m_axis);

#endif
