// Computes a product of a few rows inside the persistent kernel. It is bound by memory, so warps
// share a panel's segments, and the block then adds their sums in order.
#pragma once

#include "gpu/epilogue.h"
#include "gpu/ring.h"

namespace forerun::gpu {

// The work area has any rows that the block has packed for itself, the totals of a panel that goes
// on in the next round, and the sums of one round of chunks.
class StreamedProduct {
 public:
  FORERUN_INLINE StreamedProduct(const Frame& frame, const Instruction& op)
      : frame_(frame),
        op_(op),
        share_(stream(), frame.rows_in(op.output)),
        rows_(is_routed(stream()) ? 1 : frame.rows_in(op.output)),
        segments_(int(stream().segments)),
        panel_chunks_(op.gate == kAbsent ? segments_ : 2 * segments_),
        format_(int(schedule().format)),
        blocks_(frame.weights[op.weight].blocks()),
        grid_(frame.weights[op.weight].grid),
        carried_(work_floats() +
                 frame.rows_in(op.output) * int(schedule().local_stride) / sizeof(float)),
        sums_(carried_ + 2 * chunk_floats()) {}

  // `is_packed` says whether the work area holds the input already.
  FORERUN_INLINE void run(Ring& ring, bool& is_packed) const {
    const Schedule& own = schedule();
    if (!own.keeps_packed) is_packed = false;
    if (is_routed(stream()) && stream().awaits_routes) ring.resume();
    if (!share_.count) return;
    Rows inputs = Rows::of(frame_, op_.input);
    if (own.local_stride) {
      const Rows local = {work_area(), int(own.local_stride)};
      if (!is_packed) pack(inputs, local);
      inputs = local, is_packed = true;
    }
    const int chunks = share_.count * panel_chunks_;
    const int capacity = int(work_floats() + kWorkBytes / sizeof(float) - sums_) / chunk_floats();
    FORERUN_NO_UNROLL
    for (int begin = 0, chunk = warp_index(); begin < chunks;) {
      // A round has whole panels, or a part of one.
      const int end = capacity >= panel_chunks_
                          ? lesser(begin + capacity - capacity % panel_chunks_, chunks)
                          : lesser(begin + capacity, begin - begin % panel_chunks_ + panel_chunks_);
      FORERUN_NO_UNROLL
      for (; chunk < end; chunk += kWarps) {
        multiply(ring, inputs_of(inputs, chunk), uint32_t(chunk) % segments_,
                 sums_ + (chunk - begin) * chunk_floats());
      }
      sync_block();
      StreamedProduct(frame_, op_).add_up(begin, end);  // So no register has kept its sizes.
      if ((begin = end) < chunks) sync_block();
    }
  }

 private:
  static FORERUN_INLINE const Stream& stream() { return context().command.stream; }
  FORERUN_INLINE int chunk_floats() const { return rows_ * kPanelChannels; }

  // An expert's chunk meets one row, and perhaps only that choice's part of it.
  FORERUN_INLINE Rows inputs_of(Rows all, int chunk) const {
    if (!is_routed(stream())) return all;
    const Place place = choice_at(stream(), frame_.scratch, share_.first + chunk / panel_chunks_);
    return {all[place.row] + place.choice * int(schedule().choice_bytes), all.stride};
  }

  // Norms and packs the whole input, which costs each block less than another wait would.
  FORERUN_INLINE void pack(Rows source, Rows target) const {
    Buffer packed = frame_.buffers[op_.input];
    packed.encoding = schedule().encoding, packed.zero_point = schedule().zero_point;
    const Weight* gains = op_.norm_weight == kAbsent ? nullptr : frame_.weights + op_.norm_weight;
    pack_rows(source, frame_.rows_in(op_.output), gains, float(op_.epsilon), packed, target,
              carried_);
    sync_block();
  }

  FORERUN_INLINE void multiply(Ring& ring, Rows inputs, int segment, float* sums) const {
    const int first = segment * kUnitBlocks, end = lesser(first + kUnitBlocks, blocks_);
    FORERUN_NO_UNROLL
    for (int block = first; block < end; ring.release()) {
      const CopiedPiece piece = ring.take();
      with_format(format_, [&](auto own) {
        constexpr int kMost = decltype(own)::kPieceBlocks;
        own.template add_few<kMost>(piece, lesser(kMost, end - block),
                                    inputs.first + block * own.kInputBytes, inputs.stride, rows_,
                                    grid_, block == first, lane_, sums);
        block += kMost;
      });
    }
  }

  // Adds the sums of the chunks [begin, end). A warp takes a row of a panel, and a lane a channel.
  FORERUN_INLINE void add_up(int begin, int end) const {
    const Epilogue epilogue(frame_, op_);
    const int first_panel = begin / panel_chunks_, first = begin % panel_chunks_;
    const int count = lesser(end - begin, panel_chunks_), panels = (end - begin) / count;
    FORERUN_NO_UNROLL
    for (int item = warp_index(); item < panels * rows_; item += kWarps) {
      const int panel = item / rows_, row = item % rows_;
      const int place = row * kPanelChannels + lane_index();
      const float* sums = sums_ + (panel * count - first) * chunk_floats() + place;
      Array<float, 1> totals[2];  // of the weight, and of any gate
      unrolled<2>([&](int i) {
        float& total = totals[i][0] = first ? carried_[i * chunk_floats() + place] : 0;
        in_batches<8>(
            greater(first, i * segments_), lesser(first + count, (i + 1) * segments_), 1,
            [&](int chunk) { return sums[chunk * chunk_floats()]; },
            [&](int, float sum) { total += sum; });
      });
      if (first + count < panel_chunks_) {
        unrolled<2>([&](int i) { carried_[i * chunk_floats() + place] = totals[i][0]; });
      } else {
        const int own = share_.first + first_panel + panel;
        const bool has_choice = is_routed(stream());
        const int channel =
            (has_choice ? own % int(stream().panels) : own) * kPanelChannels + lane_index();
        epilogue.finish(has_choice ? choice_at(stream(), frame_.scratch, own) : Place{row}, channel,
                        totals[0], totals[1]);
      }
    }
  }

  const Frame& frame_;
  const Instruction& op_;
  const Share share_;
  const int rows_, segments_, panel_chunks_, format_, blocks_;
  const uint16_t* const grid_;
  const uint32_t lane_ = lane_index();  // What a format derives from it serves every piece.
  float *const carried_, *const sums_;
};

}  // namespace forerun::gpu
