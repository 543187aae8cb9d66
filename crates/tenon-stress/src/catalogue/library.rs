//! The calls that every library has, and the doctor.

use std::ffi::{c_char, c_void};

use tenon_core::abi::tenon_device;
use tenon_core::ffi::Growable;
use tenon_deform::ffi::{tenon_deform_prepare, tenon_deform_self_test};
use tenon_distance::ffi::{tenon_distance_prepare, tenon_distance_self_test};
use tenon_doctor::ffi::*;
use tenon_features::ffi::{tenon_features_prepare, tenon_features_self_test};
use tenon_network::ffi::{tenon_network_prepare, tenon_network_self_test};
use tenon_sparse::ffi::{tenon_sparse_prepare, tenon_sparse_self_test};

use super::{Call, Entry};
use crate::scene::Scene;

macro_rules! on_a_device {
    ($($export:ident),+) => {
        vec![$(Entry { name: stringify!($export), build: |s| {
            let device = device(s);
            // SAFETY: the scene keeps `exec`.
            Call::plain(move |exec, error| unsafe { $export(exec, device, error) })
        } }),+]
    };
}

pub(super) fn device(s: &Scene) -> tenon_device {
    let usual = s.device.to_abi();
    tenon_device { device_type: s.choice(usual.device_type, &[0, 1, 2, 3, 13, -1]), device_id: s.code(usual.device_id) }
}

fn doctor(s: &Scene) -> Call {
    extern "C" fn ignore(_: *mut c_void, _: *const c_char) {}
    let args = tenon_doctor_args {
        receive: s.choice(Some(ignore), &[None]),
        flags: s.choice(TENON_DOCTOR_NO_SELF_TEST, &[3, 4, u64::MAX]),
        ..Growable::new()
    };
    let (args, problems) = (s.sized(args), s.or_null(s.keep(0)));
    // SAFETY: the scene keeps both.
    Call::plain(move |_, error| unsafe { tenon_doctor_report(args, problems, error) })
}

pub fn entries() -> Vec<Entry> {
    let mut all = on_a_device!(
        tenon_deform_prepare,
        tenon_sparse_prepare,
        tenon_distance_prepare,
        tenon_network_prepare,
        tenon_features_prepare,
        tenon_deform_self_test,
        tenon_sparse_self_test,
        tenon_distance_self_test,
        tenon_network_self_test,
        tenon_features_self_test
    );
    all.push(Entry { name: "tenon_doctor_report", build: doctor });
    all
}
