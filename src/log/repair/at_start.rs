//! Opens a log whose last frames may be broken, and repairs them without an operator.
//!
//! A standalone broker cannot know whether such frames were acknowledged, and has no peer to ask. So it repairs the log
//! from its last checkpoint on: the intact records stay, and the offsets that the rest could have had are given up.
//!
//! The repair first saves the frames in a `.suspect` file, and ends with checkpoints beyond them. A suspect file that
//! no checkpoint has passed therefore tells a start to resume the repair, unless the log was cut there instead.

use std::sync::Arc;
use std::time::Instant;

use super::inspect::Directory;
use super::{Plan, Repairable, Scope, planner};
use crate::log::archive::saved_tails;
use crate::log::format::{Listing, Scanner, Slot, files};
use crate::log::recovery::{self, IfBroken, Opened, Replay, Role, torn_tail};
use crate::log::{Position, Result, Settings};
use crate::runtime::Disk;

/// Like [`recovery::open`], and also returns the state that it has built from `empty_state`.
pub fn open<S: Repairable, R: Replay>(
    disk: Arc<dyn Disk>,
    settings: Settings,
    role: Role,
    empty_state: fn() -> R,
    now: Instant,
) -> Result<(Opened, R)> {
    if role == Role::Standalone {
        let unfinished = settle_earlier_repairs(&*disk)?;
        if unfinished.is_none() {
            let mut state = empty_state();
            let opened = recovery::try_open(disk.clone(), settings, role, &mut state, IfBroken::Stop, now);
            if let Some(opened) = opened.map_err(recovery::advise_repair)? {
                return Ok((opened, state));
            }
        }
        repair_tail::<S>(&*disk, unfinished)?;
    }
    let mut state = empty_state();
    let opened = recovery::open(disk, settings, role, &mut state, now)?;
    Ok((opened, state))
}

/// A repair that an earlier start began.
#[derive(Clone, Copy)]
struct Unfinished {
    /// Where its first broken frame is.
    position: Position,
    epoch: u64,
}

/// Returns the repair that has to be taken up again. One that got as far as its checkpoint is only tidied up after.
fn settle_earlier_repairs(disk: &dyn Disk) -> Result<Option<Unfinished>> {
    let suspects = saved_tails::suspects(disk)?;
    if suspects.is_empty() {
        return Ok(None);
    }
    let Some(Directory { geometry, listing, .. }) = Directory::open(disk)? else { return Ok(None) };
    let marked_epoch = Slot::read(disk, &geometry).ok().flatten().map(|slot| slot.epoch);
    for (position, epoch) in suspects {
        // A start that cuts the log opens the file's epoch at that very position, and then writes it to the mark. A
        // repair opens it further on, and writes the mark last. Either sign is enough, since the other may be damaged.
        let header = Scanner::new(disk, geometry).header(position).ok().flatten();
        let is_over = header.is_some_and(|it| it.stamp.epoch >= epoch) || marked_epoch >= Some(epoch);
        if is_over {
            continue;
        }
        if listing.checkpoints.last().is_none_or(|&newest| newest <= position) {
            return Ok(Some(Unfinished { position, epoch }));
        }
        // A replay from one of these would stumble over the records that are gone.
        for &stale in listing.checkpoints.iter().filter(|&&it| it <= position) {
            files::remove_if_present(disk, &files::checkpoint(stale))?;
        }
    }
    Ok(None)
}

/// Whether a start could still cut the broken frames. It cannot once a repair has logged a frame that vouches for them.
fn can_be_cut<S>(plan: &Plan<S>, disk: &dyn Disk, listing: &Listing) -> Result<bool> {
    let Some(gap) = plan.first_damage() else { return Ok(false) };
    let beyond = torn_tail::frames_beyond(disk, plan.geometry, gap, listing)?;
    Ok(beyond.iter().all(|header| header.stamp.durable <= gap))
}

/// Repairs the log after its last checkpoint. On a full disk it begins no repair, because a broker that does not start
/// can never free any space. A resumed repair fits in the room that was found for its first attempt.
fn repair_tail<S: Repairable>(disk: &dyn Disk, unfinished: Option<Unfinished>) -> Result<()> {
    let begun_epoch = unfinished.map(|it| it.epoch);
    let Some(plan) = planner::plan_within::<S>(disk, Scope::Tail, begun_epoch, &|_, _| {})? else {
        return Ok(());
    };
    // Damage before the place where the repair began is new, and is for an operator to decide on.
    let has_new_damage =
        matches!((plan.first_damage(), unfinished), (Some(at), Some(begun)) if at < begun.position);
    if plan.conclusion.is_none() || has_new_damage {
        return Ok(());
    }
    let listing = Listing::read(disk)?;
    // What an earlier attempt left half written must not count against this one.
    listing.drafts.iter().try_for_each(|draft| disk.remove(draft))?;
    let needed_bytes = plan.needed_bytes(&listing, plan.is_damage_saved(disk)?);
    if disk.free_bytes()? < needed_bytes && can_be_cut(&plan, disk, &listing)? {
        tracing::error!(
            needed_bytes,
            "no room to repair the broken end of the log, so it is cut, and its offsets will be used again"
        );
        return Ok(());
    }
    // Logged before anything is changed, so that a crash cannot leave a loss unreported.
    tracing::error!(
        at = plan.first_damage().map(|at| at.0),
        losses = plan.state.describe_losses(),
        "found damage, or a write that a crash tore, at the end of the log; keeping its intact records"
    );
    plan.carry_out(disk)
}
