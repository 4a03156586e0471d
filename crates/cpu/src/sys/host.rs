//! What the operating system says of this machine.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::Path;
use std::thread::available_parallelism;

use sysinfo::{
    CpuRefreshKind, MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

pub const DEVICE_NAME: &str = "CPU";

/// The physical cores that the process may run on, or fewer if a cgroup's quota pays for fewer.
pub fn cores() -> usize {
    let physical = cores_in_affinity_mask().or_else(|| System::physical_core_count().ok());
    // The standard library reads the quota, of both versions of cgroups.
    available_parallelism().map_or(1, usize::from).min(physical.unwrap_or(usize::MAX)).max(1)
}

/// Known on Linux only. `sysinfo` counts the cores of the whole machine.
fn cores_in_affinity_mask() -> Option<usize> {
    let status = read_to_string("/proc/self/status").ok()?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"));
    cores_among(list.trim(), |cpu| siblings(cpu).ok())
}

/// Counts the cores of a list of processors such as `0-3,8`.
fn cores_among<Core: Ord>(list: &str, core_of: impl Fn(usize) -> Option<Core>) -> Option<usize> {
    let mut cores = BTreeSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse().ok()?..=last.parse().ok()? {
            cores.insert(core_of(cpu)?);
        }
    }
    Some(cores.len())
}

pub fn processor() -> String {
    let system = system(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.as_ref().and_then(|system| system.cpus().first()).map(|cpu| cpu.brand());
    brand.filter(|brand| !brand.is_empty()).unwrap_or(std::env::consts::ARCH).into()
}

/// What can be allocated without swapping or reaching the limit of a cgroup. Cached files count as free.
pub fn free_memory() -> Option<u64> {
    let mut system = system(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
    let (pid, nothing) = (sysinfo::get_current_pid().ok()?, ProcessRefreshKind::nothing().without_tasks());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let own = system.process(pid).and_then(Process::cgroup_limits);
    let own = own.map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = own.into_iter().chain(free_in_cgroups_v2(Path::new("/sys/fs/cgroup"), &groups));
    (system.total_memory() > 0).then(|| limits.fold(system.available_memory(), u64::min))
}

/// The least that is left in the process's cgroup or in any above it. `sysinfo` sees only what the process's
/// own cgroup uses, and so misses what its neighbours take of a shared limit, such as that of a systemd slice.
fn free_in_cgroups_v2(root: &Path, groups: &str) -> Option<u64> {
    let left_in = |group: &Path| {
        let read = |name: &str| read_to_string(root.join(group).join(name)).ok();
        let limit: u64 = read("memory.max")?.trim().parse().ok()?;
        let used = read("memory.stat")?.lines().find_map(|line| line.strip_prefix("anon ")?.parse().ok())?;
        Some(limit.saturating_sub(used))
    };
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Path::new(own).ancestors().filter_map(left_in).min()
}

fn system(wanted: RefreshKind) -> Option<System> {
    System::new_with_specifics(wanted).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sibling_threads_count_as_one_core() {
        let count = |list| cores_among(list, |cpu| (cpu < 16).then_some(cpu % 8));
        assert_eq!([count("0-15"), count("0-1,8-9"), count("3,4")], [Some(8), Some(2), Some(2)]);
        assert_eq!([count(""), count("0-16")], [None, None]);
    }

    #[test]
    fn the_tightest_cgroup_decides() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, used) in
            [("slice", "1000", 700), ("slice/tight", "150", 50), ("slice/loose", "max", 50)]
        {
            let folder = root.path().join(group);
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join("memory.max"), format!("{limit}\n")).unwrap();
            std::fs::write(folder.join("memory.stat"), format!("anon {used}\nfile 90\nanon_thp 0\n"))
                .unwrap();
        }
        let free = ["slice/tight", "slice/loose", "slice/unaccounted", "other"]
            .map(|group| free_in_cgroups_v2(root.path(), &format!("1:name=systemd:/\n0::/{group}\n")));
        assert_eq!(free, [Some(100), Some(300), Some(300), None]);
    }

    /// Stored profiles are found by the processor's name.
    #[test]
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    fn the_name_and_the_memory_agree_with_the_kernel() {
        let field = |file, key| {
            let text = read_to_string(file).unwrap();
            text.lines()
                .find(|line| line.starts_with(key))
                .unwrap()
                .split_once(':')
                .unwrap()
                .1
                .trim()
                .to_owned()
        };
        assert_eq!(processor(), field("/proc/cpuinfo", "model name"));
        let total: u64 = field("/proc/meminfo", "MemTotal").trim_end_matches(" kB").parse().unwrap();
        assert!((1 << 20..total << 10).contains(&free_memory().unwrap()));
    }
}
