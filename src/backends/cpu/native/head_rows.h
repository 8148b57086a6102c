// Walks through the rows of attention's operands, which may lie in pages.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_HEAD_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_HEAD_ROWS_H_

#include <cstdint>

#include "backends/cpu/native/rows.h"
#include "ops/heads.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// Rows that are evenly spaced within a page. Keys that are not paged are one
// page, and the queries' page is the heads of one token.
struct HeadRows {
  Vector first;
  int64_t width = 0, stride = 0;
  Vector pages = {};  // Their numbers. Without it they follow each other.
  int64_t page_size = INT64_MAX, page_stride = 0;
};

// Gives one row after another.
class RowWalk {
 public:
  RowWalk(const HeadRows& rows, int64_t first)
      : rows_(rows),
        size_(rows.first ? SizeOf(rows.first.dtype) : 0),
        column_(first / rows.page_size),
        skipped_(first % rows.page_size) {}

  const HeadRows& rows() const { return rows_; }

  Vector Next() {
    if (left_ == 0) [[unlikely]] {
      const int64_t page =
          rows_.pages ? GetIndex(rows_.pages, column_) : column_;
      at_ = (page * rows_.page_stride + skipped_ * rows_.stride) * size_;
      left_ = rows_.page_size - skipped_;
      skipped_ = 0;
      ++column_;
    }
    const Vector row{static_cast<char*>(rows_.first.data) + at_,
                     rows_.first.dtype, rows_.first.step};
    at_ += rows_.stride * size_;
    --left_;
    return row;
  }

 private:
  HeadRows rows_;
  int64_t size_;
  int64_t column_, skipped_;   // Of the next page.
  int64_t at_ = 0, left_ = 0;  // In this page: bytes from the first, and rows.
};

// A walk that prefetches: a head's rows lie too far apart for the processor to
// foresee them.
class RowStream {
 public:
  // It never looks at a row outside `some`. If it resumes another stream, its
  // first rows are on their way already.
  RowStream(const HeadRows& rows, Span some, bool resumes = false)
      : walk_(rows, some.begin),
        ahead_(rows, some.begin + (resumes ? kLead : 0)),
        bytes_(rows.width * SizeOf(rows.first.dtype)),
        left_(bytes_ > 0 ? some.size() - (resumes ? kLead : 0) : 0),
        due_(resumes ? 0 : kLead) {}

  const HeadRows& rows() const { return walk_.rows(); }

  Vector Next() {
    for (++due_; due_ > 0 && left_ > 0; --due_, --left_) {
      const void* row = ahead_.Next().data;
      const int64_t into = reinterpret_cast<intptr_t>(row) & (kCacheLine - 1);
      for (int64_t i = -into; i < bytes_; i += kCacheLine) PrefetchLine(row, i);
    }
    return walk_.Next();
  }

 private:
  static constexpr int64_t kLead = 32;

  RowWalk walk_, ahead_;
  int64_t bytes_;
  int64_t left_, due_;  // Rows to prefetch: in all, and now.
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_HEAD_ROWS_H_
