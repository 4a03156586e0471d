//! What the operating system says of this machine.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::Path;
use std::thread::available_parallelism;

pub const DEVICE_NAME: &str = "CPU";

/// The physical cores that the process may run on, or fewer if a cgroup's quota pays for fewer.
pub fn cores() -> usize {
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"));
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    let allowed =
        field(&status, "Cpus_allowed_list").and_then(|list| cores_among(list, |cpu| siblings(cpu).ok()));
    // The standard library reads the quota, of both versions of cgroups.
    available_parallelism().map_or(1, usize::from).min(allowed.unwrap_or_else(num_cpus::get_physical)).max(1)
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
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&info, "model name").unwrap_or(std::env::consts::ARCH).into()
}

/// What can be allocated without swapping or meeting a cgroup's limit. Known on Linux only.
pub fn free_memory() -> Option<u64> {
    let machine = number(&read_to_string("/proc/meminfo").ok()?, "MemAvailable")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limits =
        Path::new(own).ancestors().filter_map(|group| room(&Path::new("/sys/fs/cgroup").join(group)));
    Some(limits.fold(machine, u64::min))
}

/// The bytes left under a cgroup's limit, if it has one. Cached files make way, so they count as free.
fn room(group: &Path) -> Option<u64> {
    let read = |name: &str| read_to_string(group.join(name)).ok();
    let limit: u64 = read("memory.max")?.trim().parse().ok()?;
    Some(limit.saturating_sub(number(&read("memory.stat")?, "anon ")?))
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim_start_matches([' ', '\t', ':']))
}

fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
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
}
