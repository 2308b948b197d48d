// Keeps a warp's next weights on their way into shared memory, from one product into the next.
//
// A block owns fixed panels of every matrix. A chunk is one segment of one panel, and the block's
// warps take its chunks in turn: panel by panel, the weight before any gate. So each warp knows all
// that it will read, and can ask for it while the step still waits for the op before.
#pragma once

#include "gpu/command.h"
#include "gpu/formats.h"

namespace forerun::gpu {

// A Share is the panels of a matrix that fall to this block. The products of a phase are shared out
// as one.
struct Share {
  int first, count;

  FORERUN_INLINE Share(const Stream& stream) {
    const auto bound = [&](uint32_t block) {
      const int in_phase = int(uint32_t(stream.phase_panels) * block / num_blocks());
      return lesser(greater(in_phase - int(stream.first_panel), 0), int(stream.panels));
    };
    first = bound(block_index());
    count = bound(block_index() + 1) - first;
  }
};

// A Ring holds two pieces of a chunk, one at each end of its memory, or one that is too large.
class Ring {
 public:
  FORERUN_INLINE explicit Ring(const Launch& launch)
      : launch_(launch), stream_(at_address<const Stream>(launch.streams)) {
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
      if (stream_ == at_address<const Stream>(launch_.streams) + launch_.num_streams) return false;
      open(*stream_);
    }
    const uint32_t strip = chunk_ / segments_, offset = chunk_ % segments_ * segment_bytes_;
    source_ = weight_ + strip % 2 * to_gate_ + offset +
              uint64_t(is_gated_ ? strip / 2 : strip) * panel_bytes_;
    left_ = lesser(segment_bytes_, panel_bytes_ - offset);
    return true;
  }

  FORERUN_INLINE void open(const Stream& stream) {
    prefetch(&stream + 2);
    const Share share(stream);
    panel_bytes_ = uint32_t(stream.panel_bytes), segment_bytes_ = uint32_t(stream.segment_bytes);
    piece_bytes_ = int(stream.piece_bytes), segments_ = uint32_t(stream.segments);
    weight_ = at_address<const uint8_t>(stream.weight) + int64_t(share.first) * panel_bytes_;
    is_gated_ = stream.gate, to_gate_ = is_gated_ ? stream.gate - stream.weight : 0;
    chunk_ = warp_index();
    chunks_ =
        stream.selected && !launch_.selected ? 0 : share.count * segments_ * (is_gated_ ? 2 : 1);
  }

  const Launch& launch_;
  const Stream* stream_;  // the next to open
  const uint8_t *weight_ = nullptr, *source_ = nullptr;
  int64_t to_gate_ = 0;
  bool is_gated_ = false;
  uint32_t panel_bytes_ = 0, segment_bytes_ = 0, segments_ = 0, chunk_ = 0, chunks_ = 0;
  int piece_bytes_ = 0, left_ = 0;  // The last is what the chunk has from `source_` on.
  int older_ = 0, newer_ = 0;       // the room of the pieces that it holds
  bool is_at_end_ = false;          // the older one
};

}  // namespace forerun::gpu
