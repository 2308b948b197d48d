#include "runtime/steps.h"

#include <algorithm>

namespace forerun {
namespace {

void check(const StepLimits& limits, const Span& span) {
  const int64_t size = int64_t(span.tokens.size());
  require(span.start >= 0 && span.start <= kMaxExtent - size, "a position is out of range");
  require(span.first_seen >= 0 && span.first_seen <= span.start, "a span must see its own rows");
  require(span.num_outputs >= 0 && span.num_outputs <= size, "a span has more outputs than rows");
  require(span.page_tables.size() == limits.groups.size(),
          "a span needs a page table for each group");
  for (int64_t token : span.tokens) {
    require(token >= 0 && token < limits.vocabulary, "a token id is outside the vocabulary");
  }
  for (size_t group = 0; group < limits.groups.size(); ++group) {
    const auto& table = span.page_tables[group];
    const auto [pages, window] = limits.groups[group];
    require(span.start + size <= int64_t(table.size()) * limits.page_size,
            "a span has too few pages");
    const int64_t num_behind = window ? (span.start + 1 - window) / limits.page_size : 0;
    for (int64_t i = 0; i < int64_t(table.size()); ++i) {
      require(table[i] >= (i < num_behind ? kAbsent : 0) && table[i] < pages,
              "a page index is outside the cache");
    }
  }
}

void check_state(const StepLimits& limits, const Span& span) {
  const auto [source, target, from, to] = span.state;
  const int64_t slots = limits.state_slots, end = span.start + int64_t(span.tokens.size());
  require(source >= kAbsent && source < slots && target >= 0 && target < slots,
          "a span has no slot of recurrent state");
  require(from <= span.start && from >= span.start - (source == target ? kMaxLogged : 0) &&
              (to == from || to >= span.start) && to <= end && to >= end - kMaxLogged,
          "a span does not go on from its state, or has too long a draft");
  int64_t position = from;
  for (const Snapshot& each : span.snapshots) {
    require(each.position > position && each.position <= to && each.slot >= 0 && each.slot < slots,
            "a snapshot is out of range");
    position = each.position;
  }
}

int64_t end_of(const Span& span) { return span.start + int64_t(span.tokens.size()); }

// Writes a span's slabs in one group. An absent page's are negative, and no query reaches them.
void write_slabs(const Span& span, size_t group, int64_t page_size, int64_t* slabs) {
  const int64_t slabs_per_page = page_size / kSlabPositions;
  for (int64_t i = 0; i < divide_up(end_of(span), kSlabPositions); ++i) {
    slabs[i] = span.page_tables[group][i / slabs_per_page] * slabs_per_page + i % slabs_per_page;
  }
}

}  // namespace

std::vector<int64_t> lay_out(const StepLimits& limits, const std::vector<Span>& spans,
                             uintptr_t address) {
  const size_t groups = limits.groups.size(), num_states = limits.state_slots ? spans.size() : 0;
  int64_t num_rows = 0;
  size_t bytes = sizeof(StepTables) + sizeof(int64_t) + num_states * sizeof(StateSpan);
  for (const Span& span : spans) {
    check(limits, span);
    num_rows += int64_t(span.tokens.size());
    require(num_rows <= limits.rows, "a step has more rows than its plan");
    if (num_states) check_state(limits, span);
    bytes += span.tokens.size() * (sizeof(Row) + sizeof(int32_t)) +
             groups * (1 + divide_up(end_of(span), kSlabPositions)) * sizeof(int64_t) +
             span.snapshots.size() * sizeof(Snapshot);
  }

  std::vector<int64_t> words(divide_up(bytes, sizeof(int64_t)));
  int64_t* next = words.data();
  const auto take = [&](auto*& items, size_t count) {
    items = reinterpret_cast<std::remove_reference_t<decltype(items)>>(next);
    next += divide_up(count * sizeof *items, sizeof(int64_t));
  };
  const uintptr_t distance = address ? address - uintptr_t(words.data()) : 0;
  const auto moved = [&](auto* place) { return decltype(place)(uintptr_t(place) + distance); };

  StepTables* tables;
  Row* rows;
  int32_t* selected;
  StateSpan* states;
  take(tables, 1), take(rows, num_rows), take(selected, num_rows), take(states, num_states);
  *tables = {moved(rows), moved(selected), 0, 0, moved(states), moved(states + num_states), 0};
  for (const Span& span : spans) {
    const int64_t size = int64_t(span.tokens.size()), end = end_of(span);
    if (num_states) {
      Snapshot* snapshots;
      take(snapshots, span.snapshots.size());
      Snapshot* last = std::copy(span.snapshots.begin(), span.snapshots.end(), snapshots);
      *states++ = {span.state, tables->num_rows, span.start, end, moved(snapshots), moved(last)};
    }
    int64_t **own, *slabs;
    take(own, groups);
    for (size_t group = 0; group < groups; ++group) {
      take(slabs, divide_up(end, kSlabPositions));
      write_slabs(span, group, limits.page_size, slabs);
      own[group] = moved(slabs);
    }
    for (int64_t i = 0; i < size; ++i) {
      if (i >= size - span.num_outputs) selected[tables->num_selected++] = tables->num_rows;
      rows[tables->num_rows++] = {int32_t(span.tokens[i]),
                                  int32_t(span.start + i),
                                  int32_t(span.first_seen),
                                  int32_t(span.is_block ? end : span.start + i + 1),
                                  moved(own),
                                  span.uses_long_rope,
                                  span.adapter};
    }
    tables->chunks = greater(tables->chunks, divide_up(end, kChunkPositions));
  }
  return words;
}

}  // namespace forerun
