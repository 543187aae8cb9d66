//! The host's own cuBLAS, through one handle for each thread and context.
//!
//! Nothing here reports an error: whenever cuBLAS cannot serve, Tenon's own product kernel does.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cudaDataType_t};
use cudarc::driver::sys::CUstream;
use once_cell::sync::OnceCell;
use tenon_core::DType;
use tenon_core::exec::CublasUse;

use crate::function_table;
use crate::loader::{Library, mapped_libraries};
use crate::product::Product;
use crate::queue::Queue;

function_table!(Cublas {
    cublasCreate_v2(*mut cublasHandle_t);
    cublasSetStream_v2(cublasHandle_t, CUstream);
    cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
    cublasGemmStridedBatchedEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType_t, c_int, i64,
        *const c_void, cudaDataType_t, c_int, i64, *const c_void,
        *mut c_void, cudaDataType_t, c_int, i64,
        c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
});

/// Matches `libcublas.so.12` and `libcublas-<hash>.so.12`, but not cuBLASLt.
fn is_cublas(file_name: &[u8]) -> bool {
    file_name.starts_with(b"libcublas.so") || file_name.starts_with(b"libcublas-")
}

impl Cublas {
    /// The one copy in the process. Looked for on every use, because a second may have been loaded since.
    fn find(policy: CublasUse) -> Option<&'static Self> {
        static BOUND: OnceCell<Cublas> = OnceCell::new();
        if policy == CublasUse::Never {
            return None;
        }
        let mapped = mapped_libraries(is_cublas);
        let open = || match &mapped[..] {
            [path] => Library::already_mapped(path),
            [] if policy == CublasUse::Load => {
                Library::open(c"libcublas.so.13").or_else(|_| Library::open(c"libcublas.so.12"))
            }
            _ => Err(String::new()),
        };
        (mapped.len() <= 1).then(|| BOUND.get_or_try_init(|| Self::bind(&open()?)).ok())?
    }
}

#[derive(Clone, Copy)]
pub struct Handle {
    cublas: &'static Cublas,
    context_id: u64,
    pub raw: usize,
}

/// The handles of threads that have ended. Destroying one would wait for the whole GPU.
static SPARE: Mutex<Vec<Handle>> = Mutex::new(Vec::new());

#[derive(Default)]
struct ThreadHandles(RefCell<Vec<Handle>>);

impl Drop for ThreadHandles {
    fn drop(&mut self) {
        SPARE.lock().unwrap_or_else(PoisonError::into_inner).append(self.0.get_mut());
    }
}

thread_local!(static HANDLES: ThreadHandles = ThreadHandles::default());

impl Handle {
    /// This thread's handle in `queue`'s context.
    pub fn of(queue: &Queue) -> Option<Self> {
        let cublas = Cublas::find(queue.cublas)?;
        let fits = |handle: &Self| handle.context_id == queue.context_id;
        let spare = || {
            let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
            spare.iter().position(fits).map(|index| spare.swap_remove(index))
        };
        let own = HANDLES.try_with(|handles| {
            let mut handles = handles.0.borrow_mut();
            if !handles.iter().any(fits) {
                handles.push(spare().or_else(|| Self::create(cublas, queue))?);
            }
            handles.iter().copied().find(fits)
        });
        own.ok().flatten()
    }

    fn create(cublas: &'static Cublas, queue: &Queue) -> Option<Self> {
        // Creating a handle would ruin a capture in progress.
        if queue.is_capturing().unwrap_or(true) {
            return None;
        }
        let (mut raw, mut status) = (std::ptr::null_mut(), -1);
        // A handle that was made is kept, whatever the driver reports afterwards.
        _ = queue.driver.outside_capture_rules(|| {
            // SAFETY: the pointer is to a local, and `queue`'s context is current.
            status = unsafe { (cublas.cublasCreate_v2)(&mut raw) };
            Ok(())
        });
        (status == 0).then_some(Self { cublas, context_id: queue.context_id, raw: raw as usize })
    }

    /// Queues `product`, or returns `None` if cuBLAS cannot express it or fails.
    pub fn multiply(&self, queue: &Queue, product: &Product) -> Option<()> {
        use {cublasComputeType_t::*, cublasOperation_t::*, cudaDataType_t::*};
        let p = &product.params;
        let int = |value: i64| c_int::try_from(value).ok();
        // cuBLAS is column-major, so it is given the transposed product, right operand first.
        let (left_ld, right_ld, result_ld) =
            (int(p.left.row_stride)?, int(p.right.row_stride)?, int(p.result.row_stride)?);
        let (doubles, singles) = ([1.0f64, 0.0], [1.0f32, 0.0]);
        let (dtype, compute, [alpha, beta]) = match (product.dtype, product.allow_tf32) {
            (DType::F64, _) => {
                (CUDA_R_64F, CUBLAS_COMPUTE_64F, doubles.each_ref().map(|v| std::ptr::from_ref(v).cast()))
            }
            (_, tf32) => {
                let compute = if tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
                (CUDA_R_32F, compute, singles.each_ref().map(|v| std::ptr::from_ref(v).cast()))
            }
        };
        let (cublas, handle) = (self.cublas, self.raw as cublasHandle_t);
        let succeeded = |status: i32| (status == 0).then_some(());
        // SAFETY: the handle is this thread's, and the matrices and scratch are the call's own memory.
        unsafe {
            succeeded((cublas.cublasSetStream_v2)(handle, queue.stream))?;
            // Setting the stream resets the workspace.
            succeeded((cublas.cublasSetWorkspace_v2)(handle, product.scratch as *mut c_void, Product::SCRATCH_BYTES))?;
            succeeded((cublas.cublasGemmStridedBatchedEx)(
                handle,
                CUBLAS_OP_N,
                CUBLAS_OP_N,
                int(p.columns)?,
                int(p.rows)?,
                int(p.depth)?,
                alpha,
                p.right.data,
                dtype,
                right_ld,
                p.right.batch_stride,
                p.left.data,
                dtype,
                left_ld,
                p.left.batch_stride,
                beta,
                p.result.data,
                dtype,
                result_ld,
                p.result.batch_stride,
                int(p.batch)?,
                compute,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cublas_is_known_by_any_of_its_file_names() {
        let names =
            ["libcublas.so.13", "libcublas-3f1a.so.12", "libcublasLt.so.13", "libcublasLt-3f1a.so.12", "libcuda.so.1"];
        assert_eq!(names.map(|name| super::is_cublas(name.as_bytes())), [true, true, false, false, false]);
    }
}
