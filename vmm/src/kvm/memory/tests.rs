//! Tests of the guest's memory, which need no VM.

use std::os::unix::fs::MetadataExt;

use vm_memory::Bytes;

use super::*;

const SIZES: Sizes = Sizes {
    memory_mib: 4096,
    growth_mib: 1024,
    granted_mib: 128,
};
const LOW: GuestAddress = GuestAddress(0x1234);
const ABOVE_THE_GAP: GuestAddress = GuestAddress((1 << 32) + 0x5f_fff8);

fn save(ram: &Ram) -> (File, Chunks) {
    let file = tempfile::tempfile().unwrap();
    let chunks = ram
        .save(&File::open("/proc/self/pagemap").unwrap(), &file)
        .unwrap();
    (file, chunks)
}

fn restore((file, chunks): &(File, Chunks)) -> Ram {
    Ram::from_snapshot(SIZES, file, chunks.clone()).unwrap()
}

fn words(ram: &Ram) -> [u64; 2] {
    [LOW, ABOVE_THE_GAP].map(|address| ram.memory.read_obj(address).unwrap())
}

fn snapshot() -> (File, Chunks) {
    let ram = Ram::new(SIZES).unwrap();
    ram.memory.write_obj(1_u64, LOW).unwrap();
    ram.memory.write_obj(2_u64, ABOVE_THE_GAP).unwrap();
    save(&ram)
}

#[test]
fn a_clones_writes_reach_neither_the_snapshot_nor_another_clone() {
    let snapshot = snapshot();
    assert_eq!(snapshot.1.len(), 2);
    let (first, second) = (restore(&snapshot), restore(&snapshot));
    first.memory.write_obj(3_u64, LOW).unwrap();
    assert_eq!(
        [words(&first), words(&second), words(&restore(&snapshot))],
        [[3, 2], [1, 2], [1, 2]]
    );
}

#[test]
fn a_clones_snapshot_has_the_pages_that_it_never_touched() {
    let clone = restore(&snapshot());
    clone.memory.write_obj(3_u64, LOW).unwrap();
    assert_eq!(words(&restore(&save(&clone))), [3, 2]);
}

#[test]
fn only_a_page_that_a_clone_has_written_is_private() {
    let clone = restore(&snapshot());
    words(&clone);
    clone.memory.write_obj(3_u64, LOW).unwrap();
    let mut pages = clone
        .pages_from_snapshot(&File::open("/proc/self/pagemap").unwrap())
        .unwrap();
    assert!(pages.contains(&(ABOVE_THE_GAP.0 & !0xfff, PageState::Shared)));
    pages.retain(|(_, page)| *page == PageState::Private);
    assert!(pages == [(0x1000, PageState::Private)]);
}

fn swap_out(ram: &Ram) -> File {
    let file = tempfile::tempfile().unwrap();
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    ram.swap_out(&pagemap, &file).unwrap();
    file
}

const ANONYMOUS: GuestAddress = GuestAddress(64 << 20);

#[test]
fn pages_come_back_from_each_suspension_even_where_zeros_cover_a_files() {
    let clone = restore(&snapshot());
    let seen = |ram: &Ram| (words(ram), ram.memory.read_obj::<u64>(ANONYMOUS).unwrap());
    for (low, anonymous) in [(0_u64, 5_u64), (7, 0), (8, 9)] {
        clone.memory.write_obj(low, LOW).unwrap();
        clone.memory.write_obj(anonymous, ANONYMOUS).unwrap();
        assert!(swap_out(&clone).metadata().unwrap().blocks() * 512 < 1 << 20);
        clone.discard().unwrap();
        clone.swap_in().unwrap();
        assert_eq!(seen(&restore(&save(&clone))), ([low, 2], anonymous));
        assert_eq!(seen(&clone), ([low, 2], anonymous));
    }
}

#[test]
fn a_suspension_that_was_given_up_leaves_nothing_for_the_next() {
    let ram = Ram::new(SIZES).unwrap();
    let neighbour = GuestAddress(ANONYMOUS.0 + PAGE_SIZE as u64);
    ram.memory.write_obj(5_u64, ANONYMOUS).unwrap();
    swap_out(&ram);
    ram.memory.write_obj(0_u64, ANONYMOUS).unwrap();
    ram.memory.write_obj(6_u64, neighbour).unwrap();
    swap_out(&ram);
    ram.discard().unwrap();
    let seen = [ANONYMOUS, neighbour].map(|address| ram.memory.read_obj::<u64>(address).unwrap());
    assert_eq!(seen, [0, 6]);
}

#[test]
fn each_region_is_aligned_for_huge_pages() {
    for memory_mib in [258, 4096] {
        for region in Ram::new(Sizes {
            memory_mib,
            ..SIZES
        })
        .unwrap()
        .memory
        .iter()
        {
            assert_eq!(region.as_ptr().addr() % CHUNK_SIZE, 0);
            assert_eq!(region.start_addr().0 % CHUNK_SIZE as u64, 0);
        }
    }
}

#[test]
fn a_snapshot_has_the_memory_that_the_guest_has_added() {
    let ram = Ram::new(SIZES).unwrap();
    let last_word = GuestAddress(ram.growth_address + (128 << 20) - 8);
    ram.memory.write_obj(7_u64, last_word).unwrap();
    assert_eq!(
        restore(&save(&ram))
            .memory
            .read_obj::<u64>(last_word)
            .unwrap(),
        7
    );
}

#[test]
fn a_snapshot_that_is_cut_short_is_refused() {
    let (file, chunks) = snapshot();
    file.set_len(SNAPSHOT_OFFSET + 4096).unwrap();
    assert!(Ram::from_snapshot(SIZES, &file, chunks).is_err());
}
