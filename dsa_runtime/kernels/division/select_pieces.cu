// Selects from this rank's pieces of the rows, straight into what it sends.
//
// The host cannot know which rows those are, or how long. So every block gives each piece a team
// of 1, 2, 4, 8 or 16 blocks by its length, lays the teams end to end with the largest first, and
// finds its own place among them. Pieces of one block may outnumber the blocks, which take turns.
#include "common/scan.cuh"
#include "piece.cuh"

struct PieceTarget {
  const float* scores;  // by position in the whole row
  int *positions, *keys;
};
__shared__ PieceTarget target;

// The selection writes positions. If the row is cut, each one's key goes with it.
struct CandidateEntry {
  const struct RowWriter& unused;
  int column;

  DEVICE void operator=(int position) const {
    const PieceTarget to = target;
    to.positions[column] = position + 1;
    if (to.keys && position >= 0) to.keys[column] = candidate_key(__ldg(to.scores + position));
  }
};
#define DSA_ENTRY CandidateEntry
#include "topk/row.cuh"

constexpr int kMostRows = DSA_MOST_ROWS;
static_assert(kMostRows <= kThreads, "a thread for each row");
// A team has at most a block for every so many scores: with this, none holds over a tile.
constexpr int kLeastShare = kTile / 2;

struct PiecesArguments {
  TopkArguments topk;
  const RowPiece* pieces;
  int* part;
};

// From L2, since the kernel that wrote it may still be running.
DEVICE RowPiece read_piece(const PiecesArguments& arguments, int row) {
  const int4* words = reinterpret_cast<const int4*>(arguments.pieces + row);
  const int4 a = __ldcg(words), b = __ldcg(words + 1);
  return {a.x, a.y, a.z, a.w, b.x, b.y, {b.z, b.w}};
}

// One word counts the teams of every size. That of teams of 2^n blocks starts at this bit, and has
// room for those of up to 255 blocks in all.
DEVICE int count_bit(int n) { return n * (17 - n) / 2 + (n > 0) * 2; }
DEVICE int teams_of(unsigned counts, int n) {
  return counts >> count_bit(n) & (1 << count_bit(n + 1) - count_bit(n)) - 1;
}

// What a block does next.
struct Task {
  Window window;
  int team_size, rank;
};
__shared__ Task task;
__shared__ short later_rows[kMostRows];  // by turn

// One thread calls this, and a barrier must follow.
DEVICE void take_piece(const PiecesArguments& arguments, int row, RowPiece piece, int team_size,
                       int rank) {
  const Score* scores = arguments.topk.scores + row * arguments.topk.row_stride;
  target = {reinterpret_cast<const float*>(scores) - piece.start,
            arguments.part + 4ll * piece.place.positions,
            piece.place.keys ? arguments.part + 4ll * piece.place.keys : nullptr};
  task = {{scores + piece.skip, piece.start + piece.skip, piece.count}, team_size, rank};
}

// Each thread has one row's piece. Takes this block's first, lists its later ones, and returns the
// blocks of all teams.
DEVICE int form_teams(const PiecesArguments& arguments, RowPiece piece) {
  __shared__ unsigned warp_shares[32], warp_teams[32];
  __shared__ int blocks;
  const unsigned shares = (piece.count + kLeastShare - 1u) / kLeastShare;
  const unsigned total = DSA_CLUSTERS ? sum_block(shares, warp_shares) : 0;
  const unsigned due = total > gridDim.x ? __fdividef(shares * gridDim.x, total + 1) : shares;
  const int n = 31 - __clz(min(max(due, 1u), unsigned(cluster_size())));
  const Scanned teams = scan_block(shares ? 1u << count_bit(n) : 0, warp_teams);
  if (shares || threadIdx.x == 0) {
    int start = teams_of(teams.before, n) << n, all = 0, turn = 0;
#pragma unroll
    for (int size = 0; size <= 4; ++size) {
      all += teams_of(teams.total, size) << size;
      if (size > n) start += teams_of(teams.total, size) << size;
    }
    if (threadIdx.x == 0) blocks = all;
#pragma unroll 1
    for (; start >= gridDim.x; start -= gridDim.x) ++turn;
    if (const unsigned rank = blockIdx.x - start; shares && rank < 1 << n) {
      if (turn)
        later_rows[turn] = threadIdx.x;
      else
        take_piece(arguments, threadIdx.x, piece, 1 << n, rank);
    }
  }
  sync_block();
  return blocks;
}

// The plan is read before the wait. It is there, because the scorer lets this kernel start only
// once it has written the plan, or has waited for the kernel that did.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    select_pieces(const __grid_constant__ PiecesArguments arguments) {
  const RowPiece piece =
      threadIdx.x < arguments.topk.rows ? read_piece(arguments, threadIdx.x) : RowPiece{};
  open_mailboxes();
  clear_bins();
  clear_rivals();
  int left = form_teams(arguments, piece) - blockIdx.x;
  wait_for_mailboxes();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int turn = 1; left > 0; ++turn) {
    select_row(arguments.topk, {0, 0, task.window}, {task.team_size, task.rank});
    if (LIKELY((left -= gridDim.x) <= 0)) return;
    sync_block();
    clear_bins();
    clear_rivals();
    if (threadIdx.x == 0)
      take_piece(arguments, later_rows[turn], read_piece(arguments, later_rows[turn]), 1, 0);
    sync_block();
  }
}
