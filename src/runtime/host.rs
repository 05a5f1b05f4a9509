//! What this machine allows: locked memory, cores, memory and descriptors.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the limit on locked bytes as far as this user may, and returns it.
pub fn raise_memlock_limit() -> u64 {
    raise(Resource::Memlock)
}

/// Raises the limit on open files as far as this user may, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    raise(Resource::Nofile)
}

fn raise(resource: Resource) -> u64 {
    let maximum = getrlimit(resource).maximum;
    // Where that is refused, the old limit stands.
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// How many cores this process can keep busy, given its affinity mask and its cgroup's quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A core that one thread can have to itself.
#[derive(Clone, Copy, Debug)]
pub struct Core(core_affinity::CoreId);

impl Core {
    /// A core for each of `threads` threads, or none if they should not be pinned.
    pub fn for_threads(threads: usize) -> Vec<Core> {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        if may_pin(threads, allowed.len(), cores()) {
            allowed.into_iter().map(Core).collect()
        } else {
            Vec::new()
        }
    }

    pub fn pin_this_thread(self) {
        if !core_affinity::set_for_current(self.0) {
            tracing::warn!(core = self.0.id, "cannot pin a thread to its core; it runs unpinned");
        }
    }
}

/// Threads are pinned only when they fill the affinity mask exactly. With cores to spare, every node on the host would
/// choose the same first ones. With too few, or under a CPU quota, the cores are shared anyway.
fn may_pin(threads: usize, allowed_cores: usize, usable_cores: usize) -> bool {
    threads == allowed_cores && allowed_cores == usable_cores
}

/// Lets the other threads go before the calling one, whenever they want the same core.
///
/// A low priority alone would not do: a shard that wakes would still wait for the rest of this thread's time slice, which
/// is some milliseconds. `SCHED_IDLE` would do, but a busy host could then starve the thread.
pub fn give_way() {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_BATCH as u32,
        sched_flags: 0,
        sched_nice: 10,
        sched_priority: 0,
        // The time slice, in nanoseconds. This is the shortest there is, and Linux before 6.12 ignores it.
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: The kernel only reads `attributes`, which states its own size. If it refuses, the thread competes as an equal.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// The lowest memory limit on this process's cgroup and its ancestors. `memory.high` counts too, because beyond it the
/// kernel stalls the process.
pub fn cgroup_memory_bytes() -> Option<u64> {
    cgroup_limit(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

fn cgroup_limit(memberships: &str, root: &Path) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, files) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"][..]),
            _ if controllers.split(',').any(|c| c == "memory") => {
                (root.join("memory"), &["memory.limit_in_bytes"][..])
            }
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let paths = groups.flat_map(|group| files.iter().map(move |file| group.join(file)));
        paths.filter_map(|path| fs::read_to_string(mount.join(path)).ok()?.trim().parse().ok()).min()
    };
    memberships.lines().filter_map(limit).min()
}

/// Keeps frame-sized buffers on the heap. By default glibc maps and unmaps each, at a page fault per block.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes two integers and only sets thresholds, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_among_ancestors_binds() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: &str, text| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        put("a/b/memory.max", "max\n");
        put("a/memory.max", "5000\n");
        put("memory/c/memory.limit_in_bytes", "700\n");
        assert_eq!(cgroup_limit("0::/a/b\n", root.path()), Some(5000));
        assert_eq!(cgroup_limit("4:memory:/c\n1:cpu:/\n", root.path()), Some(700));
        assert_eq!(cgroup_limit("0::/elsewhere\n", root.path()), None);
        put("a/b/memory.high", "6000\n");
        assert_eq!(cgroup_limit("0::/a/b\n", root.path()), Some(5000));
        put("a/memory.high", "4000\n");
        assert_eq!(cgroup_limit("0::/a/b\n", root.path()), Some(4000));
    }

    #[test]
    fn threads_are_pinned_only_when_they_fill_the_affinity_mask() {
        assert!(may_pin(4, 4, 4));
        assert!(!may_pin(4, 64, 64), "other nodes would take the same four");
        assert!(!may_pin(4, 2, 2), "two threads would share a core");
        assert!(!may_pin(4, 4, 2), "a quota shares the cores");
    }
}
