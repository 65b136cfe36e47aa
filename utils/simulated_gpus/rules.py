"""What PyTorch's CUDA build accepts, as data. Names are without their underscores, unless a table says otherwise.

An operation in no table wants all its tensors on one device, and reads a 0-dim tensor from anywhere as a number.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Exact names. They run no kernel, and are the same on any device.
DEVICELESS = _names("size dim numel stride element_size is_contiguous is_floating_point __len__ _set_grad_enabled")

# Exact names. The result shares the first tensor's storage, and so its place.
VIEWS = _names("view expand transpose permute unsqueeze squeeze detach")

# Exact names. The other tensors give only a shape, a number or data to copy. The result is where the first one is.
UNCHECKED = _names("""
    copy_ expand_as view_as reshape_as resize_as_ is_same_size tensor_split __set__ set_ is_set_to result_type
    _has_compatible_shallow_copy_type ctc_loss _pack_padded_sequence backward grad module_load __deepcopy__
    view reshape expand repeat narrow split topk pad roll broadcast_tensors atleast_1d
""")

# A 0-dim CPU tensor passes, and one on another GPU does not.
ELEMENTWISE = _names("""
    add sub rsub mul div truediv floordiv floor_divide mod remainder eq ne lt le gt ge and or xor maximum minimum
    iadd isub imul itruediv iand ior ixor ipow radd rmul pow fmod max min multiply true_divide greater xlogy
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor lshift rshift isclose allclose contains
    kl_div lerp addcmul
""")

# Not even a 0-dim CPU tensor passes.
STRICT = _names("""
    cat stack hstack vstack isin equal clamp clip clamp_min clamp_max masked_fill masked_scatter masked_select gather
    scatter scatter_add scatter_reduce index_select index_add index_copy index_fill take take_along_dim
    repeat_interleave embedding cross_entropy searchsorted bucketize logaddexp meshgrid mse_loss addcdiv linear
""")

# So many leading operands are strict.
STRICT_LEADING = {"lerp": 2, "addcmul": 2}

# Their second argument is a dimension.
DIMENSION_SECOND = _names("""
    cat stack gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce
""")

# Keyword arguments that stand for a number, wherever their tensor is.
NUMBER_KEYWORDS = _names("alpha dim value output_size padding_idx ignore_index label_smoothing")

# Exact names. They make the host wait for the GPU.
SYNCS = _names("""
    item tolist __bool__ __int__ __float__ __index__ __contains__ nonzero argwhere unique equal allclose masked_select
""")

# Names of aten operations, whose result's size depends on values. Before Hopper, grouped products read their offsets.
KERNELS_THAT_WAIT = _names("""
    nonzero masked_select bincount _unique2 unique_dim unique_consecutive _grouped_mm grouped_mm_fallback
""")

# Exact names. On a GPU they need Triton, which a simulated one is taken to have.
TRITON_KERNELS = _names("copy_rows")

# Exact names. The argument at this position must be on the CPU.
HOST_ONLY = {"pin_memory": 0, "tensor_split": 1}

# Exact names. They build a tensor from data.
FROM_DATA = _names("tensor as_tensor asarray")

# Exact names. On a GPU they upload their data, and wait for it to arrive.
UPLOADS = FROM_DATA | {"new_tensor"}

# Exact names. They copy the argument at this position from any device.
COPIED_ARGUMENT = {"copy_": 1, "new_tensor": 1, "__setitem__": 2}

# They draw from the generator of their result's device.
RANDOM = _names("""
    rand randn randint randperm rand_like randn_like randint_like multinomial bernoulli binomial poisson normal uniform
    random exponential geometric cauchy log_normal trunc_normal kaiming_uniform kaiming_normal xavier_uniform
    xavier_normal orthogonal gumbel_softmax rrelu standard_gamma sample_dirichlet native_dropout dropout dropout1d
    dropout2d dropout3d alpha_dropout feature_alpha_dropout scaled_dot_product_attention multi_head_attention_forward
""")
