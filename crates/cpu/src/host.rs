//! What the operating system says of this machine.

use std::fs::read_to_string;
use std::path::Path;
use std::thread::available_parallelism;

/// Physical cores, or fewer if an affinity mask or a cgroup's quota says so.
pub fn cores() -> usize {
    available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical()).max(1)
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
