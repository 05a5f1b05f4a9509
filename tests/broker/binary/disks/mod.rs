//! Damaged, full, slow and failing disks, on the built binary.
