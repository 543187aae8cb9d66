//! The memory and the arguments of one call.
//!
//! Every value that a problem passes goes through a knob. A recipe turns some knobs, by number, to something hostile.
//! Memory always matches what the turned descriptors say, because a pointer that lies cannot be detected.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ptr::{null, null_mut};

use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_testkit::{Buffer, Rng, Runner};

/// A larger tensor gets strides of zero, and a larger workspace is withheld.
pub const MOST_BYTES: usize = 16 << 20;

const INTEGERS: [i64; 20] = [
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    16,
    17,
    33,
    129,
    -1,
    1 << 28,
    (1 << 31) - 1,
    1 << 31,
    (1 << 32) + 1,
    1 << 48,
    1 << 62,
    i64::MAX,
    i64::MIN,
];
const SIZES: [i64; 16] = [0, 1, 2, 3, 4, 7, 8, 9, 17, 32, 65, 130, -1, (1 << 31) + 1, (1 << 32) + 1, 1 << 61];
const REALS: [f64; 14] =
    [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-40, 1e-300, 65000.0, 3e9, -1e30, 1e308, f64::INFINITY, f64::NAN];

pub type Values<'a> = &'a dyn Fn(usize) -> f64;

/// A knob's number, how to turn it, and a detail.
pub type Turn = (usize, u8, u8);

pub struct Scene {
    pub device: Device,
    turns: Vec<Turn>,
    /// Draws the sizes and types of a varied scene.
    variety: Option<RefCell<Rng>>,
    pub knobs: Cell<usize>,
    /// Whether a turn took the report away, so that a fault in the data is returned after results were written.
    pub lacks_report: Cell<bool>,
    buffers: RefCell<Vec<Buffer>>,
    kept: RefCell<Vec<Box<dyn Any>>>,
}

fn pick<T: Copy>(choices: &[T], by: u8) -> T {
    choices[usize::from(by) % choices.len()]
}

/// Repeatable values from -1 to 1.
pub fn noise(index: usize) -> f64 {
    (index * 7919 % 2003) as f64 / 1001.5 - 1.0
}

impl Scene {
    pub fn new(device: Device, turns: Vec<Turn>) -> Self {
        Self {
            device,
            turns,
            variety: None,
            knobs: Cell::new(0),
            lacks_report: Cell::new(false),
            buffers: RefCell::default(),
            kept: RefCell::default(),
        }
    }

    /// With nothing hostile, but other sizes, types and flags.
    pub fn varied(device: Device, seed: u64) -> Self {
        Self { variety: Some(Rng::with_seed(seed).into()), ..Self::new(device, Vec::new()) }
    }

    /// One of `others` half of the time in a varied scene.
    fn vary<T: Copy>(&self, usual: T, others: &[T]) -> T {
        let draw = self.variety.as_ref().map(|random| random.borrow_mut().usize(..2 * others.len()));
        draw.and_then(|index| others.get(index).copied()).unwrap_or(usual)
    }

    fn knob(&self) -> Option<(u8, u8)> {
        let number = self.knobs.replace(self.knobs.get() + 1);
        self.turns.iter().find(|turn| turn.0 == number).map(|&(_, how, detail)| (how, detail))
    }

    pub fn choice<T: Copy>(&self, usual: T, others: &[T]) -> T {
        self.knob().map_or(usual, |(how, _)| pick(others, how))
    }

    pub fn int(&self, usual: i64) -> i64 {
        self.choice(usual, &INTEGERS)
    }

    /// An enum or a set of flags.
    pub fn code(&self, usual: i32) -> i32 {
        self.choice(usual, &[0, 1, 2, 3, 4, 5, -1, i32::MAX])
    }

    /// A size that several tensors share.
    pub fn size(&self, usual: i64) -> i64 {
        self.choice(self.vary(usual, &[1, 3, 16, 32, 64, 128, 256]), &SIZES)
    }

    pub fn real(&self, usual: f64) -> f64 {
        self.choice(usual, &REALS)
    }

    pub fn float_type(&self) -> DType {
        let usual = self.vary(DType::F32, &[DType::F16, DType::BF16, DType::F64]);
        self.choice(usual, &[DType::F16, DType::BF16, DType::F64, DType::F16, DType::U8])
    }

    pub fn keep<T: 'static>(&self, value: T) -> *mut T {
        // A vector's elements stay where they are, and are not reborrowed when it moves.
        let mut holder = vec![value];
        let pointer = holder.as_mut_ptr();
        self.kept.borrow_mut().push(Box::new(holder));
        pointer
    }

    pub fn or_null<T>(&self, pointer: *mut T) -> *mut T {
        self.choice(pointer, &[null_mut()])
    }

    /// An argument struct, in memory of exactly the size that it claims.
    pub fn sized<T: Growable + 'static>(&self, value: T) -> *const T {
        let Some((how, detail)) = self.knob() else { return self.keep(value) };
        let claimed = pick(&[0, 8, size_of::<T>() - 8, size_of::<T>() - 1, size_of::<T>() + 8, usize::MAX], how);
        let mut bytes = vec![detail % 2; claimed.clamp(8, size_of::<T>() + 8)];
        // SAFETY: both sides have that many bytes, and argument structs have no padding.
        unsafe { bytes.as_mut_ptr().copy_from((&raw const value).cast(), bytes.len().min(size_of::<T>())) };
        bytes[..8].copy_from_slice(&claimed.to_ne_bytes());
        let pointer = bytes.as_ptr().cast();
        self.keep(bytes);
        if detail % 4 == 3 { null() } else { pointer }
    }

    pub fn memory(&self, bytes: usize, content: &[u8]) -> usize {
        let buffer = Buffer::new(self.device, bytes);
        buffer.write(content);
        let address = buffer.address();
        self.buffers.borrow_mut().push(buffer);
        address
    }

    pub fn last_cpu_buffer(&self) -> Option<(usize, usize)> {
        let buffers = self.buffers.borrow();
        buffers.last().filter(|_| self.device == Device::Cpu).map(|buffer| (buffer.address(), buffer.bytes()))
    }

    /// Every byte of every buffer, once the guard bands have been found whole.
    pub fn contents(&self) -> Vec<Vec<u8>> {
        self.buffers.borrow().iter().map(Buffer::read).collect()
    }

    pub fn tensor(&self, mut dtype: DType, shape: &[i64], values: Values) -> *const tenon_tensor {
        let (how, detail) = self.knob().map_or((u8::MAX, 0), |(how, detail)| (how % 20, detail));
        let (mut shape, mut random) = (shape.to_vec(), Rng::with_seed(detail.into()));
        let axis = random.usize(..shape.len());
        match how {
            0 => return null(),
            1 => shape[axis] = pick(&SIZES, detail),
            2 => shape.resize(random.usize(..10), 1),
            3 => {
                dtype =
                    pick(&[DType::F16, DType::BF16, DType::F32, DType::F64, DType::U8, DType::I32, DType::I64], detail)
            }
            _ => {}
        }
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        let (mut strides, mut elements) = (vec![0; shape.len()], 1i64);
        if how == 4 {
            random.shuffle(&mut order);
        }
        for index in order {
            strides[index] = elements.saturating_mul(if how == 5 && index == axis { 3 } else { 1 });
            elements = strides[index].saturating_mul(shape[index].max(1));
        }
        if shape.iter().any(|&size| size <= 0) || elements > (MOST_BYTES / dtype.size()) as i64 {
            (elements, strides) = (shape.iter().all(|&size| size > 0).into(), vec![0; shape.len()]);
        }
        let hostile = |random: &mut Rng| {
            if DType::FLOATS.contains(&dtype) {
                pick(&REALS, random.u8(..))
            } else {
                pick(&INTEGERS, random.u8(..)) as f64
            }
        };
        let mut content = vec![0; if how == 6 { dtype.size() } else { 0 }];
        for index in 0..elements as usize {
            let value =
                if (7..11).contains(&how) && random.u8(..) <= detail { hostile(&mut random) } else { values(index) };
            content.extend(&tenon_testkit::encode(dtype, value)[..dtype.size()]);
        }
        let mut raw = tenon_tensor {
            data: self.memory(content.len(), &content) as _,
            device: self.device.to_abi(),
            ndim: shape.len() as i32,
            dtype: dtype.to_abi(),
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        match how {
            6 => raw.byte_offset = pick(&[1, dtype.size() as u64, dtype.size() as u64, u64::MAX], detail),
            11 => {
                (raw.byte_offset, strides[axis]) =
                    (((shape[axis].max(1) - 1) * strides[axis]) as u64 * dtype.size() as u64, -strides[axis])
            }
            12 => strides[axis] = pick(&[0, 0, 1 << 60, i64::MIN], detail),
            13 => raw.data = null_mut(),
            14 => raw.shape = null(),
            15 => raw.ndim = pick(&[-1, i32::MIN, i32::MAX], detail),
            16 => {
                raw.dtype = tenon_dtype {
                    code: detail % 8,
                    bits: pick(&[0, 1, 24, 128], detail / 8),
                    lanes: (detail % 3).into(),
                }
            }
            17 => {
                raw.device = tenon_device {
                    device_type: pick(&[0, 2, 7, -1], detail),
                    device_id: pick(&[-1, 99, i32::MAX], detail),
                }
            }
            18.. if how != u8::MAX => {
                let buffers = self.buffers.borrow();
                let roomy: Vec<_> = buffers.iter().filter(|buffer| buffer.bytes() >= content.len()).collect();
                raw.data = pick(&roomy, detail).address() as _;
            }
            _ => {}
        }
        self.keep((shape, strides));
        self.keep(raw)
    }

    pub fn input(&self, dtype: DType, shape: &[i64]) -> *const tenon_tensor {
        self.tensor(dtype, shape, &noise)
    }

    pub fn output(&self, dtype: DType, shape: &[i64]) -> *const tenon_tensor {
        self.tensor(dtype, shape, &|_| 77.0)
    }

    /// A file's bytes on the CPU, which a turn cuts, or changes in one place.
    pub fn file(&self, content: &[u8]) -> *const tenon_tensor {
        let mut bytes = content.to_vec();
        if let Some((how, detail)) = self.knob() {
            bytes[(usize::from(how) << 8 | usize::from(detail)) % content.len()] ^= 1 << (detail % 8);
        }
        bytes.truncate(self.size(content.len() as i64).max(0) as usize);
        let shape = self.keep([bytes.len() as i64]).cast();
        // SAFETY: the scene keeps the vector.
        let data = unsafe { (*self.keep(bytes)).as_mut_ptr() }.cast();
        let (device, dtype) = (Device::Cpu.to_abi(), DType::U8.to_abi());
        self.or_null(self.keep(tenon_tensor { data, device, ndim: 1, dtype, shape, strides: null(), byte_offset: 0 }))
    }

    pub fn count(&self, value: i64) -> *const tenon_tensor {
        let value = self.int(value);
        self.tensor(DType::I32, &[1], &|_| value as f64)
    }

    pub fn exec(&self) -> tenon_exec {
        let mut exec = Runner::new(self.device, self.choice(self.vary(0, &[1, 2]), &[1, 2, 3, 8, 1 << 31])).raw;
        exec.threads = self.choice(2, &[0, 1, 3, -1]);
        exec.allocator = self.choice(crate::allocator::exact(), &[null()]);
        self.with_workspace(exec, 0)
    }

    pub fn with_workspace(&self, exec: tenon_exec, bytes: usize) -> tenon_exec {
        let (given, shift) = self.choice((bytes, 0), &[(bytes.saturating_sub(1), 0), (0, 0), (bytes, 8)]);
        let given = if self.turns.is_empty() { given } else { given.min(MOST_BYTES) };
        let workspace = self.or_null((self.memory(given + shift, &[]) + shift) as _);
        tenon_exec { workspace, workspace_bytes: given, ..exec }
    }
}
