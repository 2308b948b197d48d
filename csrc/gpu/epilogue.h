// Does all that is fused after a product's sums, as kernels/product.h does.
#pragma once

#include "gpu/lora.h"
#include "gpu/packing.h"

namespace forerun::gpu {

// A Place says which row a product's sums belong to, and for experts which of the row's choices.
struct Place {
  int row, choice = 0, expert = 0;
};

// Returns an expert's place in a product's weight, or kAbsent if another rank or the CPU has it.
FORERUN_INLINE int own_expert(const Stream& stream, float id) {
  const uint32_t place = int(id) - int(stream.first_expert);
  return place < uint32_t(stream.experts) ? int(place) : kAbsent;
}

// An Epilogue holds in registers what it needs of the instruction.
class Epilogue {
 public:
  FORERUN_INLINE Epilogue(const Frame& frame, const Instruction& op)
      : frame_(frame),
        op_(op),
        output_(Rows::of(frame, op.output)),
        residuals_(op.second == kAbsent ? Rows{} : Rows::of(frame, op.second)),
        bias_(op.bias == kAbsent ? nullptr : frame.weights[op.bias].vector()),
        channels_(int(frame.weights[op.weight].channels)),
        encoding_(int(frame.buffers[op.output].encoding)),
        activation_(int(op.activation)),
        factor_(float(op.scalar)),
        has_minima_(!frame.buffers[op.output].zero_point),
        is_gated_(op.gate != kAbsent) {}

  // Finishes a lane's channels of a row. All lanes must call it, and those with none to finish give
  // the row kAbsent. Neighbouring lanes have the neighbouring channels of a panel.
  template <int Size>
  FORERUN_INLINE void finish(Place place, int channel, Array<float, Size> values,
                             Array<float, Size> gates) const {
    const int row = place.row;
    if (has_op(Opcode::kShrink) && row != kAbsent) {
      expand(frame_, op_.shrunk, schedule().weight_number, row, channel, values);
      expand(frame_, op_.shrunk_gate, schedule().gate_number, row, channel, gates);
    }
    Array<float, Size> residuals = {};
    if (residuals_.first && row != kAbsent) {
      residuals = load<Array<float, Size>>(residuals_[row] + channel * sizeof(float));
    }
    if (bias_) {
      const float* bias = bias_ + greater(place.expert, 0) * channels_ + channel;
      unrolled<Size>([&](int i) { values[i] += channel + i < channels_ ? bias[i] : 0; });
    }
    if (activation_ != kAbsent) {
      unrolled<Size>([&](int i) {
        const float activated = activate(activation_, is_gated_ ? gates[i] : values[i]);
        values[i] = is_gated_ ? values[i] * activated : activated;
      });
    }
    unrolled<Size>([&](int i) {
      values[i] = residuals_.first ? values[i] * factor_ + residuals[i] : values[i] * factor_;
      if (has_op(Opcode::kExperts) && place.expert == kAbsent) values[i] = 0;
    });
    const int column = place.choice * int(round_up(channels_, kPanelChannels)) + channel;
    pack_values<1>(values, encoding_, has_minima_, row == kAbsent ? nullptr : output_[row], column);
  }

 private:
  const Frame& frame_;
  const Instruction& op_;
  const Rows output_, residuals_;
  const float* const bias_;
  const int channels_, encoding_, activation_;
  const float factor_;
  const bool has_minima_, is_gated_;
};

}  // namespace forerun::gpu
