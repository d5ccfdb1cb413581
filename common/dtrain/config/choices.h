#pragma once

// The choices that the config and the library's own options have in common.
namespace dtrain {

/// kAuto is NCCL with a GPU for every rank, and else shared memory within a node and Gloo between.
enum class Backend { kAuto, kGloo, kNccl };

/// When rank 0's buffers, such as BatchNorm's running statistics, replace the other ranks'.
enum class BufferSync { kDisabled, kForwardPass, kBeforeEval };

/// The type in which gradients travel.
enum class GradCompression { kNone, kFp16, kBf16 };

enum class Precision { kFp32, kBf16, kFp16 };

enum class ScheduleName { kConstant, kLinear, kCosine };

/// Where a momentum teacher's buffers come from.
enum class TeacherBuffers {
  kOwn,      ///< It runs in training mode and gathers its own statistics, as in DINO.
  kCopy,     ///< It runs in evaluation mode with the student's, as in SwAV.
  kAverage,  ///< It runs in evaluation mode with a moving average of the student's.
};

}  // namespace dtrain
