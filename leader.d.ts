export interface RunOnLeaderOptions {
  /**
   * The scheduled instant that this call stands for: a `Date`, or an RFC 3339 time with an offset. It counts to the
   * second. Every host must give the same one, so pass the scheduler's planned time, never `new Date()`.
   * Default: the nearest minute.
   */
  slot?: Date | string
}

/** `slot` is RFC 3339 in UTC, such as `2026-01-31T09:00:00Z`. */
export type RunOnLeaderResult<Value> =
  { ran: true; slot: string; value: Value } | { ran: false; slot: string; reason: string }

/**
 * Whether this host leads its fleet now. Every worker on the host gets the same answer, so use `runOnLeader` for
 * work that must happen once.
 *
 * Rejects when the module cannot be reached or cannot tell.
 */
export function isLeader(): Promise<boolean>

/**
 * Calls `fn` in one worker of one host for each `name` and slot. Call it from every worker on every host.
 * While `fn` runs, a drain waits for it and this worker is not scaled away.
 *
 * With a `claim_store`, a follower may wait up to 5 x `takeover_seconds` for its answer.
 * Rejects with whatever `fn` throws, and when the module cannot be reached.
 */
export function runOnLeader<Value>(
  name: string,
  fn: (slot: string) => Value,
  options?: RunOnLeaderOptions,
): Promise<RunOnLeaderResult<Awaited<Value>>>
