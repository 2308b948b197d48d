// Keeps a warp's next weights on their way into shared memory, from one product into the next.
//
// A block owns fixed panels of every matrix. A chunk is one segment of one panel, and the block's
// warps take its chunks in turn: panel by panel, the weight before any gate. So each warp knows all
// that it will read, and can ask for it while the step still waits for the op before. Only experts
// must wait until their router has run.
#pragma once

#include "gpu/command.h"
#include "gpu/epilogue.h"
#include "gpu/formats.h"

namespace forerun::gpu {

FORERUN_INLINE bool is_routed(const Stream& stream) {
  return has_op(Opcode::kExperts) && stream.choices;
}

// A Share is the panels of a matrix that fall to this block. The plain products of a phase are
// shared out as one. Experts count as one long matrix: the panels of each choice of each row.
struct Share {
  int first, count;

  FORERUN_INLINE Share(const Stream& stream, int rows) {
    const uint32_t chosen = is_routed(stream) ? rows * uint32_t(stream.choices * stream.panels) : 0;
    const auto bound = [&](uint32_t block) {
      if (is_routed(stream)) return int(chosen * block / num_blocks());
      const int in_phase = int(uint32_t(stream.phase_cost) * block / num_blocks());
      const uint32_t own = greater(in_phase - int(stream.first_cost), 0);
      return lesser(int(own / uint32_t(stream.panel_cost)), int(stream.panels));
    };
    first = bound(block_index());
    count = rows ? bound(block_index() + 1) - first : 0;
  }
};

// Returns whose a panel of that long matrix is.
FORERUN_INLINE Place choice_at(const Stream& stream, const uint8_t* scratch, uint32_t panel) {
  const uint32_t pair = panel / uint32_t(stream.panels), choices = uint32_t(stream.choices);
  const int row = pair / choices, choice = pair % choices;
  const uint8_t* routes = scratch + stream.routes + row * stream.route_stride;
  return {row, choice, own_expert(stream, load(routes + choice * sizeof(float)))};
}

// A Ring holds two pieces of a chunk, one at each end of its memory, or one that is too large.
class Ring {
 public:
  FORERUN_INLINE Ring() : stream_(at_address<const Stream>(launch().streams)) { fill(); }

  // Goes on to the experts whose routes it has waited for.
  FORERUN_INLINE void resume() {
    has_routes_ = true;
    fill();
  }

  // Waits for the next piece.
  FORERUN_INLINE CopiedPiece take() const {
    if (newer_) {
      wait_copies<1>();
    } else {
      wait_copies<0>();
    }
    sync_warp();
    return {place(is_at_end_, older_)};
  }

  // Gives that piece's room to a later one.
  FORERUN_INLINE void release() {
    sync_warp();
    older_ = newer_, newer_ = 0, is_at_end_ = !is_at_end_;
    fill();
  }

 private:
  static FORERUN_INLINE const Launch& launch() { return context().launch; }
  static FORERUN_INLINE uint8_t* place(bool is_at_end, int room) {
    return work_area() + kWorkBytes + (warp_index() + is_at_end) * kRingBytes - is_at_end * room;
  }

  FORERUN_HOT void fill() {
    FORERUN_NO_UNROLL
    while (!newer_ && (left_ > 0 || next_chunk())) {
      const int bytes = lesser(left_, piece_bytes_), room = (bytes + kLineBytes - 1) & -kLineBytes;
      if (older_ + room > kRingBytes) return;
      uint8_t* target = place(is_at_end_ != (older_ > 0), room);
      copy_piece<kWarpLanes, kLargestPiece>(target, source_, bytes, lane_index());
      commit_copies();
      newer_ = older_ ? room : 0;
      older_ = older_ ? older_ : room;
      source_ += bytes, left_ -= bytes;
    }
  }

  // Moves on to the warp's next chunk, and says whether there is one.
  FORERUN_INLINE bool next_chunk() {
    FORERUN_NO_UNROLL
    for (chunk_ += kWarps; chunk_ >= chunks_; ++stream_) {
      if (stream_ == at_address<const Stream>(launch().streams) + launch().num_streams)
        return false;
      if (is_routed(*stream_) && stream_->awaits_routes && !has_routes_) return false;
      open(*stream_);
    }
    const uint32_t strip = chunk_ / segments_, offset = chunk_ % segments_ * segment_bytes_;
    uint32_t panel = first_panel_ + (is_gated_ ? strip / 2 : strip);
    if (is_routed(stream_[-1])) {
      const uint32_t panels = uint32_t(stream_[-1].panels);
      const Place place = choice_at(stream_[-1], at_address<uint8_t>(launch().scratch), panel);
      panel = greater(place.expert, 0) * panels + panel % panels;
    }
    source_ = weight_ + strip % 2 * to_gate_ + uint64_t(panel) * panel_bytes_ + offset;
    left_ = lesser(segment_bytes_, panel_bytes_ - offset);
    return true;
  }

  FORERUN_INLINE void open(const Stream& stream) {
    prefetch(&stream + 2);
    const Share share(stream, int(stream.selected ? launch().selected : launch().rows));
    panel_bytes_ = uint32_t(stream.panel_bytes), segment_bytes_ = uint32_t(stream.segment_bytes);
    piece_bytes_ = int(stream.piece_bytes), segments_ = uint32_t(stream.segments);
    weight_ = at_address<const uint8_t>(stream.weight), first_panel_ = share.first,
    has_routes_ = false;
    is_gated_ = stream.gate, to_gate_ = is_gated_ ? stream.gate - stream.weight : 0;
    chunk_ = warp_index();
    chunks_ = share.count * segments_ * (is_gated_ ? 2 : 1);
  }

  const Stream* stream_;  // the next to open
  const uint8_t *weight_ = nullptr, *source_ = nullptr;
  int64_t to_gate_ = 0;
  uint32_t first_panel_ = 0;
  bool is_gated_ = false, has_routes_ = false;
  uint32_t panel_bytes_ = 0, segment_bytes_ = 0, segments_ = 0, chunk_ = 0, chunks_ = 0;
  int piece_bytes_ = 0, left_ = 0;  // The last is what the chunk has from `source_` on.
  int older_ = 0, newer_ = 0;       // the room of the pieces that it holds
  bool is_at_end_ = false;          // the older one
};

}  // namespace forerun::gpu
