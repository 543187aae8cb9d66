use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, guard, new_handle, read_handle, write_result};

use super::tenon_runtime_context;
use crate::Graph;

/// GPU work that can be queued again and again.
pub struct tenon_runtime_graph(Graph);

/// From now on, the work that this thread queues in the context is recorded instead of run.
pub unsafe extern "C" fn tenon_runtime_capture_begin(
    context: *const tenon_runtime_context,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { guard("runtime_capture_begin", error, || read_handle("context", context)?.0.begin_capture()) }
}

/// Ends the capture, even if it fails. With a null `graph`, what was recorded is dropped.
pub unsafe extern "C" fn tenon_runtime_capture_end(
    context: *const tenon_runtime_context,
    graph: *mut *mut tenon_runtime_graph,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("runtime_capture_end", error, || {
            let made = read_handle("context", context)?.0.end_capture(!graph.is_null())?;
            made.map_or(Ok(()), |made| write_result("graph", graph, new_handle(tenon_runtime_graph(made))))
        })
    }
}

/// Queues the work on its context's stream. Memory that it uses, but did not allocate, must still be alive.
pub unsafe extern "C" fn tenon_runtime_graph_replay(
    graph: *const tenon_runtime_graph,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { guard("runtime_graph_replay", error, || read_handle("graph", graph)?.0.replay()) }
}

/// Null is ignored.
pub unsafe extern "C" fn tenon_runtime_graph_destroy(graph: *mut tenon_runtime_graph) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(graph) }
}
