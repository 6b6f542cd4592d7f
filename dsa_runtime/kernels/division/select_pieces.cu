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

// One word counts the teams of every size. That of teams of 2^n blocks starts at this bit, and has
// room for those of up to 255 blocks in all.
DEVICE int count_bit(int n) { return n * (17 - n) / 2 + (n > 0) * 2; }
DEVICE int teams_of(unsigned counts, int n) {
  return counts >> count_bit(n) & (1 << count_bit(n + 1) - count_bit(n)) - 1;
}

__shared__ short own_rows[kMostRows];
__shared__ int2 first_team;  // its size, and this block's rank in it

// Lists this block's rows, and returns the blocks of all teams. A barrier must follow.
DEVICE int form_teams(const PiecesArguments& arguments) {
  __shared__ unsigned warp_scores[32], warp_teams[32];
  const int count = threadIdx.x < arguments.topk.rows ? arguments.pieces[threadIdx.x].count : 0;
  const unsigned shares = (count + kLeastShare - 1) / kLeastShare;
  const unsigned total = DSA_CLUSTERS ? scan_block(shares, warp_scores).total : 0;
  const unsigned due = total > gridDim.x ? shares * gridDim.x / total : shares;
  const int n = 31 - __clz(min(max(due, 1u), unsigned(cluster_size())));
  const Scanned teams = scan_block(count > 0 ? 1u << count_bit(n) : 0, warp_teams);
  int start = teams_of(teams.before, n) << n, blocks = 0;
#pragma unroll
  for (int size = 0; size <= 4; ++size) {
    blocks += teams_of(teams.total, size) << size;
    if (size > n) start += teams_of(teams.total, size) << size;
  }
  int turn = 0;
  for (; start >= gridDim.x; start -= gridDim.x) ++turn;
  const unsigned rank = blockIdx.x - start;
  if (count > 0 && rank < 1 << n) {
    own_rows[turn] = threadIdx.x;
    if (turn == 0) first_team = {1 << n, int(rank)};
  }
  return blocks;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    select_pieces(const __grid_constant__ PiecesArguments arguments) {
  clear_bins();
  clear_rivals();
  open_mailboxes();
  sync_block();
  wait_for_mailboxes();
  wait_for_previous_kernel();
  const int blocks = form_teams(arguments);
#pragma unroll 1
  for (int turn = 0; blockIdx.x + turn * gridDim.x < blocks; ++turn) {
    sync_block();
    if (turn > 0) clear_bins(), clear_rivals();
    const int row = own_rows[turn];
    const RowPiece piece = arguments.pieces[row];
    const Score* scores = arguments.topk.scores + row * arguments.topk.row_stride;
    if (threadIdx.x == 0)
      target = {reinterpret_cast<const float*>(scores) - piece.start,
                arguments.part + 4 * piece.place.positions,
                piece.place.keys ? arguments.part + 4 * piece.place.keys : nullptr};
    sync_block();
    const Window window = {scores + piece.skip, piece.start + piece.skip, piece.count};
    select_row(arguments.topk, {row, 0, window}, turn ? Team{1, 0} : Team{first_team.x, first_team.y});
  }
}
